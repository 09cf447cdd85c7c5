"""Constrained decoding with llguidance: grammar compilation, and the per-request matcher."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llmrun.core.errors import GrammarError
from llmrun.tokenizer.json_schema import check_grammar_size
from llmrun.tokenizer.matcher_compiler import compile_matcher
from llmrun.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Thread-safe.

    `marker_tokens` maps the control tokens that count as text to that text.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, marker_tokens: Mapping[int, bytes]
    ) -> None:
        self._tokenizer, self._marker_tokens = tokenizer, marker_tokens
        self._vocab_size = vocab_size
        self._lock = threading.Lock()

    def compile(self, lark: str, subject: str, **subgrammars: str) -> "CompiledGrammar":
        """`lark` refers to a subgrammar as `@name`. Errors refer to the grammar as `subject`."""
        sources = {"root": lark, **subgrammars}
        check_grammar_size("".join(sources.values()), subject)
        grammars = [{"name": name, "lark_grammar": source} for name, source in sources.items()]
        with self._lock:
            guidance_tokenizer = self._guidance_tokenizer
        factory = partial(compile_matcher, guidance_tokenizer, json.dumps({"grammars": grammars}))
        return CompiledGrammar(factory, subject, self._tokenizer, self._vocab_size)

    @cached_property
    def _guidance_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        adapter = _TokenizerAdapter(self._tokenizer, self._marker_tokens)
        return LLTokenizer(TokenizerWrapper(adapter))


class CompiledGrammar:
    """A grammar in its initial state, shared by all requests that use it.

    Copies of an llguidance matcher share one lazily built lexer, and its errors are permanent.
    """

    def __init__(
        self,
        compile_matcher: Callable[[], "LLMatcher"],
        subject: str,
        tokenizer: Tokenizer,
        vocab_size: int,
    ) -> None:
        self.compile_matcher, self.subject, self.vocab_size = compile_matcher, subject, vocab_size
        self.virtual_end_id = tokenizer.size  # see `_TokenizerAdapter`
        self.end_ids = [token_id for token_id in tokenizer.end_ids if token_id < vocab_size]
        self.has_failed = False  # if so, it must not be reused for new requests
        self._initial_matcher = compile_matcher()
        # Some errors appear only when a mask is computed.
        matcher = GrammarMatcher(self, self._initial_matcher, shares_lexer=False)
        matcher.apply_mask(np.zeros(vocab_size, np.float32))

    def create_matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self, self._initial_matcher.deep_copy(), shares_lexer=True)


class GrammarMatcher:
    """The grammar state of one request: `apply_mask`, sample, `accept_token`, and repeat."""

    def __init__(
        self, grammar: CompiledGrammar, matcher: "LLMatcher", *, shares_lexer: bool
    ) -> None:
        self._grammar, self._matcher, self._shares_lexer = grammar, matcher, shares_lexer
        self._accepted_ids: list[int] = []

    @property
    def is_finished(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def apply_mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that cannot come next to -inf."""
        grammar = self._grammar
        bitmask = np.frombuffer(self._run_matcher(lambda each: each.compute_bitmask()), np.uint8)
        count = max(grammar.vocab_size, grammar.virtual_end_id + 1)
        is_allowed = np.unpackbits(bitmask, count=count, bitorder="little").view(np.bool_)
        may_end, is_allowed[grammar.virtual_end_id] = is_allowed[grammar.virtual_end_id], False
        is_allowed[grammar.end_ids] = may_end
        np.putmask(logits, ~is_allowed[: grammar.vocab_size], -np.inf)
        if logits.max() == -np.inf:
            raise GrammarError(f"{grammar.subject} requires text that the model cannot generate")

    def accept_token(self, token_id: int) -> None:
        if token_id in self._grammar.end_ids:
            token_id = self._grammar.virtual_end_id
        self._run_matcher(lambda each: each.consume_token(token_id))
        self._accepted_ids.append(token_id)

    def _run_matcher[T](self, operation: Callable[["LLMatcher"], T]) -> T:
        result = operation(self._matcher)
        if not self._matcher.is_error():
            return result
        self._grammar.has_failed = True
        cause = self._matcher.get_error().strip().partition("\n")[0]
        if not (self._shares_lexer and cause.startswith("lexer error")):
            raise GrammarError(f"{self._grammar.subject} cannot be enforced: {cause:.300}")
        # Another request may have exhausted the shared lexer, so retry with a private one.
        self._matcher, self._shares_lexer = self._grammar.compile_matcher(), False
        self._matcher.consume_tokens(self._accepted_ids)
        return self._run_matcher(operation)


class _TokenizerAdapter:
    """The tokenizer interface of llguidance.

    A model may have several end tokens or none, so one virtual token past the last represents them.
    """

    def __init__(self, tokenizer: Tokenizer, marker_tokens: Mapping[int, bytes]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [
            b"" if token_id in tokenizer.end_ids else tokenizer.get_token_bytes(token_id)
            for token_id in range(tokenizer.size)
        ]
        for token_id, data in marker_tokens.items():
            self.tokens[token_id] = data
        self._token_ids = {data: token_id for token_id, data in enumerate(self.tokens)}
        self._max_token_length = max(map(len, self.tokens))
        markers = b"|".join(map(re.escape, marker_tokens.values()))
        self._marker_pattern = re.compile(b"(%s)" % (markers or b"(?!)"))
        self._marker_ids = {data: token_id for token_id, data in marker_tokens.items()}
        self.tokens.append(b"\xff<end>")  # 0xff marks a special token
        self.eos_token_id, self.bos_token_id = tokenizer.size, None

    def __call__(self, data: bytes) -> list[int]:
        """Encode text that the grammar forces. The tokens must decode to a prefix of `data`.

        Each mask uses only the first token, so a long constant is not encoded in full every step.
        """
        data = data[: 4 * self._max_token_length].decode(errors="ignore").encode()
        return [
            token_id
            for part in self._marker_pattern.split(data)
            for token_id in self._encode_part(part)
        ]

    def _encode_part(self, data: bytes) -> list[int]:
        if data in self._marker_ids:
            return [self._marker_ids[data]]
        token_ids: list[int] = self._tokenizer.encode_continuation(data.decode())
        if b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return self._encode_greedily(data)  # the tokenizer added a space or normalized the text

    def _encode_greedily(self, data: bytes) -> list[int]:
        token_ids, offset = [], 0
        while offset < len(data):
            prefixes = (data[offset : offset + n] for n in range(self._max_token_length, 0, -1))
            prefix = next((prefix for prefix in prefixes if prefix in self._token_ids), None)
            if prefix is None:
                break
            token_ids.append(self._token_ids[prefix])
            offset += len(prefix)
        return token_ids
