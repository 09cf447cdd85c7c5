"""The known reasoning and tool-call formats, and their selection from a chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from llmrun.core.vocabulary import TokenType
from llmrun.tokenizer.parsers.deepseek_r1 import DeepSeekR1Format
from llmrun.tokenizer.parsers.hermes import HermesFormat
from llmrun.tokenizer.parsers.llama3 import Llama3Format
from llmrun.tokenizer.parsers.mistral import MistralArrayFormat, MistralCallIdFormat, MistralFormat
from llmrun.tokenizer.parsers.tool_call_format import ToolCallFormat
from llmrun.tokenizer.tokenizer import Tokenizer


class ReasoningFormat(NamedTuple):
    start_marker: str
    end_marker: str


THINK_TAGS = ReasoningFormat("<think>", "</think>")
HERMES, LLAMA3 = HermesFormat(), Llama3Format()

# In both lists, the first format that matches the template is selected.
REASONING_FORMATS = (THINK_TAGS, ReasoningFormat("[THINK]", "[/THINK]"))
TOOL_CALL_FORMATS = (
    HERMES,
    MistralCallIdFormat(),
    MistralFormat(),
    MistralArrayFormat(),
    DeepSeekR1Format(),
    LLAMA3,
)

_PROMPT_SUFFIX_TOKENS = 32  # enough for a reasoning marker in single bytes, and whitespace


@dataclass(frozen=True)
class ChatFormat:
    """The markup of the reply to one chat prompt."""

    reasoning: ReasoningFormat = THINK_TAGS
    starts_in_reasoning: bool = False  # the prompt ends inside a reasoning block
    may_start_reasoning: bool = False  # the model is expected to open a reasoning block itself
    is_continuation: bool = False  # the prompt ends inside the text of an assistant message
    # The format that the template renders calls in. None if it is not in TOOL_CALL_FORMATS.
    template_call_format: ToolCallFormat | None = None
    has_native_tools: bool = False  # the template describes the tools itself

    @classmethod
    def from_prompt(
        cls,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        has_tools: bool = False,
        think: bool = True,
        continued_content: str = "",
    ) -> Self:
        """`continued_content` is the unfinished assistant message that ends the prompt, if any."""
        source = tokenizer.template.get_source(with_tools=has_tools)
        matches = (each for each in REASONING_FORMATS if any(marker in source for marker in each))
        start, end = reasoning = next(matches, THINK_TAGS)
        content = continued_content.strip()
        suffix_ids = prompt_ids[-(_PROMPT_SUFFIX_TOKENS + len(continued_content.encode())) :]
        suffix = _decode_with_control_tokens(tokenizer, suffix_ids).rstrip()
        suffix = suffix.removesuffix(content).rstrip()
        is_opened = content.startswith(start) or (start in source and suffix.endswith(start))
        return cls(
            reasoning,
            starts_in_reasoning=is_opened and end not in content,
            may_start_reasoning=think and end in source and not (content or suffix.endswith(end)),
            is_continuation=bool(content),
            template_call_format=next(
                (each for each in TOOL_CALL_FORMATS if each.matches_template(source)), None
            ),
            has_native_tools=has_tools and tokenizer.template.has_native_tools,
        )

    @property
    def prompt_call_format(self) -> ToolCallFormat:
        """The format that the prompt asks for, and that grammars enforce."""
        return (self.template_call_format if self.has_native_tools else None) or HERMES

    @property
    def accepted_call_formats(self) -> tuple[ToolCallFormat, ...]:
        """The formats of an unconstrained reply. Models of many families use the last two."""
        return tuple(dict.fromkeys([self.template_call_format or HERMES, HERMES, LLAMA3]))


def find_marker_tokens(tokenizer: Tokenizer) -> dict[int, bytes]:
    """Return the markers that the tokenizer does not decode verbatim, such as control tokens."""
    markers = {marker for each in REASONING_FORMATS for marker in each}
    markers.update(marker for each in TOOL_CALL_FORMATS for marker in each.markers)
    return {
        token_id: text.encode()
        for token_id, text in enumerate(tokenizer.vocabulary.tokens)
        if text in markers and tokenizer.get_token_bytes(token_id) != text.encode()
        if token_id not in tokenizer.end_ids
    }


def _is_control_token(tokenizer: Tokenizer, token_id: int) -> bool:
    return (
        token_id < tokenizer.size
        and tokenizer.vocabulary.token_types[token_id] == TokenType.CONTROL
    )


def _decode_with_control_tokens(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    return b"".join(
        tokenizer.vocabulary.tokens[token_id].encode()
        if _is_control_token(tokenizer, token_id)
        else tokenizer.get_token_bytes(token_id)
        for token_id in token_ids
    ).decode(errors="replace")
