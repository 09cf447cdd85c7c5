"""The pre-tokenizers that `tokenizer.ggml.pre` names, as `tokenizers` pipelines.

Where llama.cpp approximates a source tokenizer's regex for its own regex engine, the source regex
is used here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmrun.core.vocabulary import METASPACE, BpeModel
from llmrun.loader.vocabularies.common import iterate_steps

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WORD = _WORD_PREFIX + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+", f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*")
_CONTRACTED_WORDS = "|".join(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS)
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SYMBOL_LINE, _SYMBOL_PATH = _SYMBOLS + r"[\r\n]*", _SYMBOLS + r"[\r\n/]*"
_SPACES = r"\s+(?!\S)|\s+"
_WHITESPACE = r"\s*[\r\n]+|" + _SPACES
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, aligned to the right
_LINES = r"[^\n]+|\n+"

_HAN_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-"
    "\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-"
    "\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-"
    "\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
)
_DEEPSEEK3_SYMBOLS = r" ?[\p{P}\p{S}]+"
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af"
    "\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_KANA}"
)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _join_alternatives(*patterns: str) -> str:
    return "|".join(patterns)


def _build_tiktoken_pattern(
    word: str = _WORD,
    number: str = _DIGIT,
    symbols: str = _SYMBOL_LINE,
    whitespace: str = _WHITESPACE,
) -> str:
    """Build a variant of the cl100k pattern. The defaults are Qwen2's."""
    return _join_alternatives(_CONTRACTION, word, number, symbols, whitespace)


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_QWEN2 = _build_tiktoken_pattern()
_QWEN35 = _build_tiktoken_pattern(
    word=_WORD_PREFIX + r"[\p{L}\p{M}]+", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_LLAMA3 = _build_tiktoken_pattern(number=_DIGITS)
_JAIS2 = _build_tiktoken_pattern(
    number=_DIGITS,
    whitespace=_join_alternatives(
        r"\s*[\r\n]+",
        *(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")),
        r"\s{1}",
    ),
)
_EXAONE_MOE = _build_tiktoken_pattern(
    word=_WORD_PREFIX + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    symbols=_SYMBOLS + r"[\r\n/]?",
    whitespace=r"\s*[\r\n]|" + _SPACES,
)
_K2_HORIZON = _build_tiktoken_pattern(_WORD_PREFIX + r"(?:\p{L}|\p{M}|\u200C|\u200D)+", _DIGITS)
_SEED_CODER = _build_tiktoken_pattern(number=r"\p{N}{1}", symbols=r" ?[^\s\p{L}\p{N}\r\n]+")
TEKKEN_PATTERN = _join_alternatives(*_CASED_WORDS, _DIGIT, _SYMBOL_PATH, _WHITESPACE)
_TEKKEN_NUM3 = _join_alternatives(
    *_CASED_WORDS, _THOUSANDS, r"\p{N}{1,2}", _SYMBOL_PATH, _WHITESPACE
)
_GPT4O = _join_alternatives(_CONTRACTED_WORDS, _DIGITS, _SYMBOL_PATH, _WHITESPACE)
_KIMI_K2 = _join_alternatives(
    r"[\p{Han}]+",
    _CONTRACTED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]"),
    _DIGITS,
    _SYMBOL_LINE,
    _WHITESPACE,
)
_DEEPSEEK3 = _join_alternatives(_DEEPSEEK3_WORDS, _DEEPSEEK3_SYMBOLS + r"[\r\n]*", _WHITESPACE)
_SPARK = _join_alternatives(_DEEPSEEK3_WORDS, _DEEPSEEK3_SYMBOLS, r"[\r\n]", _SPACES)
_FLINT = _join_alternatives(_CONTRACTED_WORDS, _DEEPSEEK3_SYMBOLS + r"[\r\n]*", _WHITESPACE)
_YOUTU = _join_alternatives(_CONTRACTED_WORDS, _DIGIT, _SYMBOL_PATH, _WHITESPACE)


def make_split_step(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _make_replace_step(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


_ESCAPE_SPACES = _make_replace_step(" ", METASPACE)


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]  # values of tokenizer.ggml.pre; the writer uses the first
    patterns: tuple[str, ...]  # each splits the output of the previous one
    ignore_merges: bool = False  # a word that is in the vocabulary bypasses merging
    add_bos: bool = False  # the default of tokenizer.ggml.add_bos_token
    requires_bos: bool = False  # llama.cpp overrides tokenizer.ggml.add_bos_token
    byte_level: bool = True
    normalizers: tuple[Mapping[str, Any], ...] = ()

    def build_model(
        self,
        tokens: Sequence[str],
        merges: Sequence[str],
        *,
        normalizers: Sequence[Mapping[str, Any]] = (),
        prepend_space: bool = False,
        unknown_token: str | None = None,
    ) -> BpeModel:
        steps: list[dict[str, Any]] = [make_split_step(pattern) for pattern in self.patterns]
        options: dict[str, Any] = {"ignore_merges": self.ignore_merges}
        if self.byte_level:
            flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
            steps.append({"type": "ByteLevel", **flags})
        else:
            options |= {"byte_fallback": True, "unk_token": unknown_token}
        if prepend_space:
            metaspace = {"replacement": METASPACE, "prepend_scheme": "first", "split": False}
            steps.insert(0, {"type": "Metaspace", **metaspace})
        normalizers = [*normalizers, *self.normalizers]
        return BpeModel(
            token_ids=dict(zip(tokens, range(len(tokens)))),
            merges=merges,
            options=options,
            normalizer={"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
            byte_level=self.byte_level,
        )


PRE_TOKENIZERS = (
    PreTokenizer(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    PreTokenizer(("falcon",), (r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9]{3}")),
    PreTokenizer(
        ("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "gigachat",
         "a.x-4.0", "mellum", "exaone4", "modern-bert", "roberta-bpe", "jina-es", "jina-de",
         "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"),
        (_GPT2,),
    ),
    PreTokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
         "mellum2"),
        (_DIGIT, _GPT2),
    ),
    PreTokenizer(
        ("chameleon",),
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT,
         r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        add_bos=True,
    ),
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano",
         "lfm2"),
        (_LLAMA3,), ignore_merges=True, add_bos=True,
    ),
    PreTokenizer(("glm4", "glm5"), (_LLAMA3,), ignore_merges=True),
    PreTokenizer(("dbrx", "smaug-bpe", "chatglm-bpe"), (_LLAMA3,)),
    PreTokenizer(
        ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo", "f2llmv2", "domyn-edge",
         "hunyuan", "solar-open", "grok-2"),
        (_QWEN2,),
    ),
    PreTokenizer(("qwen35",), (_QWEN35,)),
    PreTokenizer(("laguna",), (_LINES, _QWEN2)),
    PreTokenizer(("jais-2",), (_JAIS2,)),
    PreTokenizer(("exaone-moe",), (_EXAONE_MOE,)),
    PreTokenizer(("k2-horizon",), (_K2_HORIZON,)),
    PreTokenizer(("seed-coder",), (_SEED_CODER,)),
    PreTokenizer(("ufakzeka",), (_join_alternatives(_WORD, _DIGIT, _SYMBOL_LINE, _WHITESPACE),)),
    PreTokenizer(
        ("bailingmoe", "bailingmoe2", "llada-moe"),
        (_build_tiktoken_pattern(whitespace=r"\s*[\r\n]|" + _SPACES),),
    ),
    PreTokenizer(
        ("minicpm5",), (_DIGITS, _build_tiktoken_pattern(number=_NUMBER)), ignore_merges=True
    ),
    PreTokenizer(("tekken", "pixtral"), (TEKKEN_PATTERN,), ignore_merges=True, add_bos=True),
    PreTokenizer(("tekken-num3",), (_TEKKEN_NUM3,), ignore_merges=True, add_bos=True),
    PreTokenizer(
        ("nemotron-3.5-embed",), (TEKKEN_PATTERN,), ignore_merges=True, add_bos=True,
        normalizers=(_make_replace_step("(?<=[\\[<])\u200c", ""),),
    ),
    PreTokenizer(("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"), (_GPT4O,)),
    PreTokenizer(("inkling2", "granite-embed-multi-97m"), (_GPT4O,), ignore_merges=True),
    PreTokenizer(("tiny_aya", "cohere2moe"), (r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    PreTokenizer(("kimi-k2",), (_KIMI_K2,)),
    PreTokenizer(("youtu",), (_YOUTU_SCRIPTS, _YOUTU), ignore_merges=True),
    PreTokenizer(("flint",), (_DIGITS, _HAN_KANA, _FLINT)),
    PreTokenizer(
        ("deepseek-llm",),
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK, _NUMBER),
    ),
    PreTokenizer(
        ("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
    ),
    PreTokenizer(
        ("deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"), (_DIGITS, _HAN_KANA, _DEEPSEEK3)
    ),
    PreTokenizer(("spark2_5",), (_DIGITS, _HAN_KANA, _SPARK, _DIGIT)),
    PreTokenizer(("afmoe",), (_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    PreTokenizer(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM,)),
    PreTokenizer(("viking",), (_BLOOM, _DIGIT)),
    PreTokenizer(("superbpe",), (_NUMBER, r"(?=(\d{3})+(?!\d))")),
    PreTokenizer(("zonos3",), (r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    PreTokenizer(
        ("gemma4", "granite-embed-multi-311m"), (_LINES,), requires_bos=True, byte_level=False,
        normalizers=(_ESCAPE_SPACES,),
    ),
    PreTokenizer(
        ("sarvam-moe", "domyn-small"), (_LINES,), byte_level=False, normalizers=(_ESCAPE_SPACES,)
    ),
    PreTokenizer(
        ("mmbert",), (r"▁[^▁\n]*|\n+",), byte_level=False,
        normalizers=(_ESCAPE_SPACES, _make_replace_step(r"(?<![^\n])(?=[^\n▁])", METASPACE)),
    ),
    PreTokenizer(
        ("soprano",), (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"), byte_level=False,
        normalizers=(_make_replace_step(r"\s+", " "), {"type": "Lowercase"}),
    ),
)  # fmt: skip


def get_pre_tokenizer(name: str) -> PreTokenizer | None:
    return next((entry for entry in PRE_TOKENIZERS if name in entry.names), None)


def find_pre_tokenizer_name(model: BpeModel, add_bos: bool) -> str | None:
    """Return the `tokenizer.ggml.pre` value that is equivalent to the pipeline of `model`."""
    normalizers = tuple(step for step in iterate_steps(model.normalizer) if step["type"] != "NFC")
    steps = iterate_steps(model.pre_tokenizer)
    patterns = tuple(pattern for step in steps for pattern in _get_split_patterns(step))
    expected = (normalizers, patterns, bool(model.options.get("ignore_merges")), model.byte_level)
    for entry in PRE_TOKENIZERS:
        actual = (entry.normalizers, entry.patterns, entry.ignore_merges, entry.byte_level)
        if actual == expected and (add_bos or not entry.requires_bos):
            return entry.names[0]
    return None


def _get_split_patterns(step: Mapping[str, Any]) -> list[str | None]:
    """Return the regexes on which `step` splits. None represents any other operation."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if step.get("individual_digits") else _NUMBER]
        case {"behavior": "Isolated"} | {"behavior": "Removed", "invert": True}:
            pattern = step.get("pattern", {}).get("Regex")
            return [pattern and pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return [None]
