"""From generated token ids to `Piece`s: detokenization, parsing and stop strings."""

from llmrun.engine.input_processor import ProcessedInput
from llmrun.engine.outputs import FinishReason, Logprob, Piece, ToolCall
from llmrun.tokenizer.detokenizer import IncrementalDetokenizer
from llmrun.tokenizer.parsers.output_parser import OutputParser, Segment, SegmentType
from llmrun.tokenizer.stop_checker import StopChecker


class OutputProcessor:
    """The text state of one request. Stop strings apply to the content only."""

    def __init__(self, inputs: ProcessedInput) -> None:
        params, chat_format, tool_choice = inputs.params, inputs.chat_format, inputs.tool_choice
        self._inputs = inputs
        self._detokenizer = None
        if inputs.tokenizer:
            starts_text = chat_format is not None and not chat_format.is_continuation
            prompt_ids = () if starts_text else inputs.prompt_ids
            self._detokenizer = IncrementalDetokenizer(
                inputs.tokenizer, prompt_ids, inputs.marker_tokens
            )
        self._parser = None
        if chat_format:
            is_constrained = inputs.grammar is not None
            self._parser = OutputParser(
                chat_format, tool_choice.functions, is_constrained=is_constrained
            )
        # A forced call has no content, except when it is truncated.
        has_stops = any(params.stops) and not tool_choice.is_required
        self._stop_checker = StopChecker(params.stops) if has_stops else None
        self._omits_reasoning = params.constrains_content
        self._has_call = False

    @property
    def stop_string(self) -> str | None:
        return self._stop_checker.matched_string if self._stop_checker else None

    def process_prompt(self, logprobs: tuple[Logprob, ...]) -> Piece:
        """Return the echoed prompt, without a last character that the reply has to complete."""
        tokenizer, text = self._inputs.tokenizer, ""
        if tokenizer:
            text = "".join(map(IncrementalDetokenizer(tokenizer).push, self._inputs.prompt_ids))
        return Piece(text, (), logprobs, content=text)

    def process_token(
        self, token_id: int, logprobs: tuple[Logprob, ...], finish_reason: FinishReason | None
    ) -> Piece:
        """The piece's `finish_reason` is "stop" if the token completes a stop string."""
        text = self._detokenizer.push(token_id) if self._detokenizer else ""
        if self._parser or self._stop_checker or finish_reason:
            return self._process_text(Piece(text, (token_id,), logprobs, finish_reason))
        return Piece(text, (token_id,), logprobs, None, text)

    def finish(self, finish_reason: FinishReason) -> Piece:
        """Return the last piece of a reply that ends without another token."""
        return self._process_text(Piece("", finish_reason=finish_reason))

    def _process_text(self, piece: Piece) -> Piece:
        text, finish_reason, stop_checker = piece.text, piece.finish_reason, self._stop_checker
        if finish_reason and self._detokenizer:
            text += self._detokenizer.flush()
        segments = [Segment(SegmentType.CONTENT, text)]
        if self._parser:
            segments = self._parser.push(text, is_final=finish_reason is not None)
            if self._parser.is_finished:
                self._parser = None
        if stop_checker:
            segments = _apply_stop_strings(segments, stop_checker, finish_reason is not None)
            finish_reason = "stop" if stop_checker.matched_string else finish_reason
        if stop_checker or self._omits_reasoning:  # otherwise `text` need not wait for the parser
            omitted_types = _REASONING_TYPES if self._omits_reasoning else ()
            text = "".join(each.text for each in segments if each.type not in omitted_types)
        return Piece(
            text,
            piece.tokens,
            piece.logprobs,
            finish_reason,
            content="".join(each.text for each in segments if each.type is SegmentType.CONTENT),
            reasoning="".join(each.text for each in segments if each.type is SegmentType.REASONING),
            tool_calls=self._collect_calls(segments),
        )

    def _collect_calls(self, segments: list[Segment]) -> tuple[ToolCall, ...]:
        calls = tuple(segment.tool_call for segment in segments if segment.tool_call)
        if not self._inputs.tool_choice.is_parallel:
            calls = () if self._has_call else calls[:1]
            self._has_call |= bool(calls)
        return calls


_REASONING_TYPES = (SegmentType.REASONING, SegmentType.REASONING_MARKUP)


def _apply_stop_strings(
    segments: list[Segment], stop_checker: StopChecker, is_final: bool
) -> list[Segment]:
    """Truncate `segments` at the first stop string within a run of content."""
    result = []
    for segment in segments:
        if segment.type is SegmentType.CONTENT:
            result.append(Segment(SegmentType.CONTENT, stop_checker.push(segment.text)))
            if stop_checker.matched_string:
                return result
        else:
            result += [Segment(SegmentType.CONTENT, stop_checker.flush()), segment]
    if is_final:
        result.append(Segment(SegmentType.CONTENT, stop_checker.flush()))
    return result
