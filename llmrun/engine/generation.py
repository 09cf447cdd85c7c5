"""The request that samples tokens from logits until a stop condition holds."""

import hashlib
import time

from llmrun.core.batch import OutputKind, StepResult
from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.engine.input_processor import ProcessedInput
from llmrun.engine.output_processor import OutputProcessor
from llmrun.engine.outputs import FinishReason, Logprob, Piece, Reply, Timings, compute_logprob
from llmrun.engine.request import Request
from llmrun.engine.sampler import NON_FINITE_LOGITS, Logits, Penalties, Sampler, find_argmax
from llmrun.engine.spec_decode.drafters import DraftHead
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.tokenizer.grammar import GrammarMatcher
from llmrun.tokenizer.tokenizer import Tokenizer

_MIN_REPORTED_PROMPT_LENGTH = 512  # uncached tokens; a shorter prefill reports no progress
_MAX_HEADER_LENGTH = 32  # tokens from the end of a user message to the start of the reply


class GenerationRequest(Request):
    def __init__(
        self, inputs: ProcessedInput, proposer: Proposer | None, progress: Progress
    ) -> None:
        prompt_ids, params = inputs.prompt_ids, inputs.params
        scores_prompt = params.echo and params.logprobs is not None
        super().__init__(list(prompt_ids), 0 if scores_prompt else len(prompt_ids) - 1)
        self.prompt_ids, self.params = prompt_ids, params
        self.reuses_cache, self.cache_salt = params.cache_prompt, params.cache_salt
        self.scheduling_group = id(prompt_ids)  # the choices of one prompt share this list
        message_ends = _find_message_ends(prompt_ids, inputs.tokenizer)
        self.checkpoints = message_ends[:1] + message_ends[-2:]
        if turn_start := inputs.turn_start:
            header = range(turn_start - _MAX_HEADER_LENGTH, turn_start)
            user_message_end = [position for position in message_ends if position in header][-1:]
            self.priority_checkpoints = [*user_message_end, turn_start - 1]
        self.pieces: list[Piece] = []
        self._max_length = len(prompt_ids) + (params.max_tokens or 0)
        self._sampler, self._proposer, self._progress = Sampler(params), proposer, progress
        drafter = proposer and proposer.drafter
        self._draft_head = drafter if isinstance(drafter, DraftHead) else None
        self.needs_hidden_states = self._draft_head is not None
        self._output_processor = OutputProcessor(inputs)
        self._logit_bias, self._grammar = inputs.logit_bias, inputs.grammar
        # Created after the prefill, so that waiting requests hold no memory for them.
        self._penalties: Penalties | None = None
        self._matcher: GrammarMatcher | None = None
        stops_at_end_token = inputs.grammar or not params.ignore_eos
        self._end_ids = inputs.tokenizer.end_ids if inputs.tokenizer and stops_at_end_token else ()
        self._prompt_logprobs = [Logprob(prompt_ids[0], None)] if scores_prompt else []
        self._digest = hashlib.sha256() if params.digest else None
        self._draft_count = self._accepted_count = self._sample_count = 0
        self._start_time = self._first_token_time = self._last_token_time = time.perf_counter()

    def propose_tokens(self, max_count: int) -> list[int]:
        max_count = min(max_count, self._max_length - len(self.token_ids) - 1)
        if self._proposer is None or max_count < 1 or not self._sample_count:
            return []
        assert self.block_table
        return self._proposer.propose_tokens(self.token_ids, max_count, self.block_table)

    def process_outputs(self, result: StepResult, draft_token_ids: list[int]) -> None:
        if self.output_kind is OutputKind.TOKENS:
            token_ids = map(self._accept_greedy_token, result.token_ids[:, 0].tolist())
        elif self._sample_count:
            token_ids = map(self._sample_token, result.logits)
        else:
            token_ids = map(self._sample_token, self._process_prefill_logits(result.logits))
        accepted_count = 0
        for token_id in token_ids:
            if self.done or token_id not in draft_token_ids[accepted_count : accepted_count + 1]:
                break
            accepted_count += 1
        if self._draft_head and len(result.embeddings) and self._sample_count:
            rows = result.embeddings[-1 - len(draft_token_ids) :]
            self._draft_head.record_hidden_states(rows[: 1 + accepted_count])
        if self._sample_count and self._can_use_device_argmax():
            self.output_kind = OutputKind.TOKENS
        if draft_token_ids and self._proposer:
            self._proposer.record_acceptance(len(draft_token_ids), accepted_count)
            self._draft_count += len(draft_token_ids)
            self._accepted_count += accepted_count

    def _process_prefill_logits(self, logits: Logits) -> Logits:
        """Score the rows that predict prompt tokens, and return the remaining rows."""
        prompt_length = len(self.prompt_ids)
        scored_count = min(len(logits), prompt_length - 1 - self.first_output_position)
        for row in logits[:scored_count]:
            self.first_output_position += 1
            token_id = self.prompt_ids[self.first_output_position]
            self._prompt_logprobs.append(compute_logprob(token_id, row, self.params.logprobs or 0))
        is_complete = scored_count < len(logits)
        uncached_count = prompt_length - (self.cached_token_count or 0)
        if self.block_table and uncached_count > _MIN_REPORTED_PROMPT_LENGTH:
            computed_count = prompt_length if is_complete else self.block_table.computed_token_count
            self._progress("Reading the prompt", computed_count, prompt_length)
        if is_complete:
            self._first_token_time = self._last_token_time = time.perf_counter()
            if self.params.echo:
                self._emit(self._output_processor.process_prompt(tuple(self._prompt_logprobs)))
            if len(self.token_ids) == self._max_length:
                self._emit(self._output_processor.finish("length"))
                return logits[:0]
            self._penalties = Penalties.from_params(
                self.params, self.prompt_ids, self._logit_bias, logits.shape[1]
            )
            self._matcher = self._grammar.create_matcher() if self._grammar else None
        return logits[scored_count:]

    def _sample_token(self, logits: Logits) -> int:
        if self._digest:
            self._digest.update(logits.data)
        adjusted = self._adjust_logits(logits) if self._penalties or self._matcher else logits
        return self._append_token(self._sampler.sample_token(adjusted, len(self.token_ids)), logits)

    def _can_use_device_argmax(self) -> bool:
        needs_logits = self._digest or self._penalties or self._matcher
        return self._sampler.is_greedy and not needs_logits and self.params.logprobs is None

    def _accept_greedy_token(self, token_id: int) -> int:
        if token_id < 0:
            raise Error(NON_FINITE_LOGITS)
        return self._append_token(token_id, None)

    def _append_token(self, token_id: int, logits: Logits | None) -> int:
        self._sample_count, self._last_token_time = self._sample_count + 1, time.perf_counter()
        if token_id in self._end_ids:
            self._emit(self._output_processor.finish("stop"))
            return token_id

        self.token_ids.append(token_id)
        self.first_output_position = len(self.token_ids) - 1
        finish_reason: FinishReason | None = None
        if len(self.token_ids) == self._max_length:
            finish_reason = "length"
        if self._penalties:
            self._penalties.record_token(token_id)
        if self._matcher:
            self._matcher.accept_token(token_id)
            finish_reason = "stop" if self._matcher.is_finished else finish_reason
        top_count = self.params.logprobs
        logprobs: tuple[Logprob, ...] = ()
        if top_count is not None and logits is not None:
            logprobs = (compute_logprob(token_id, logits, top_count),)
        self._emit(self._output_processor.process_token(token_id, logprobs, finish_reason))
        return token_id

    def _adjust_logits(self, logits: Logits) -> Logits:
        find_argmax(logits)  # raises on a NaN, which the mask could hide
        logits = logits.copy()
        if self._penalties:
            self._penalties.apply(logits)
        if self._matcher:
            self._matcher.apply_mask(logits)
        return logits

    def _emit(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if piece.finish_reason:
            self.done = True

    def free_draft_blocks(self) -> None:
        if self._proposer:
            self._proposer.free_blocks()

    def release(self) -> None:
        self._matcher = self._penalties = self._proposer = self._draft_head = None

    def build_reply(self) -> Reply:
        """Return everything generated so far."""
        pieces, cached_count = self.pieces[:], self.cached_token_count or 0
        token_ids = [token_id for piece in pieces for token_id in piece.tokens]
        logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
        prefill_count, decode_count = len(self.prompt_ids) - cached_count, self._sample_count - 1
        prefill_seconds = self._first_token_time - self._start_time
        decode_seconds = self._last_token_time - self._first_token_time
        assert self.params.seed is not None
        return Reply(
            text="".join(piece.text for piece in pieces),
            content="".join(piece.content for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
            tokens=token_ids,
            prompt_tokens=self.prompt_ids,
            finish_reason=pieces[-1].finish_reason if pieces else None,
            stop_string=self._output_processor.stop_string,
            seed=self.params.seed,
            logits_digest=self._digest.hexdigest() if self._digest else None,
            logprobs=None if self.params.logprobs is None else logprobs,
            timings=Timings(
                prompt_tokens=len(self.prompt_ids),
                cached_tokens=cached_count,
                prompt_seconds=prefill_seconds,
                generated_tokens=len(token_ids),
                decode_seconds=decode_seconds,
                guessed_tokens=self._draft_count,
                accepted_tokens=self._accepted_count,
                prefill_tokens_per_s=prefill_count / prefill_seconds if prefill_seconds else 0.0,
                decode_tokens_per_s=decode_count / decode_seconds if decode_count > 0 else 0.0,
            ),
        )


def _find_message_ends(prompt_ids: list[int], tokenizer: Tokenizer | None) -> list[int]:
    """Return the position after each end token."""
    end_ids = tokenizer.end_ids if tokenizer else ()
    return [index + 1 for index, token_id in enumerate(prompt_ids) if token_id in end_ids]
