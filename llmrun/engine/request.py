"""The unit of scheduling: the tokens to compute, and the consumer of their outputs."""

from collections.abc import Callable, Hashable, Sequence

from llmrun.core.batch import OutputKind, StepResult
from llmrun.core.interrupts import allow_interrupts
from llmrun.engine.cache.manager import BlockTable
from llmrun.engine.sampler import Logits, find_argmax


class Request:
    output_kind = OutputKind.LOGITS  # that the next step must return
    needs_hidden_states = False  # whether it must also return OutputKind.EMBEDDINGS
    reuses_cache = True
    cache_salt: Hashable = None  # only requests with equal salts share blocks
    checkpoints: Sequence[int] = ()  # prompt positions from which later prompts may diverge
    priority_checkpoints: Sequence[int] = ()  # likewise, and evicted after the others

    def __init__(self, token_ids: list[int], first_output_position: int) -> None:
        self.token_ids = token_ids
        self.first_output_position = first_output_position  # the next that needs an output
        self.scheduling_group: Hashable = id(self)  # admission is round-robin between groups
        self.block_table: BlockTable | None = None  # None while it waits
        self.cached_token_count: int | None = None  # at its first admission
        self.done = False  # any thread may set this, to abort the request
        self.error: BaseException | None = None

    @property
    def pending_token_count(self) -> int:
        table = self.block_table
        return len(self.token_ids) - (table.computed_token_count if table else 0)

    def propose_tokens(self, max_count: int) -> list[int]:
        """Return draft tokens, which are verified in the same step as the last token."""
        return []

    def process_outputs(self, result: StepResult, draft_token_ids: list[int]) -> None:
        """Consume the rows from `first_output_position` on (possibly none), and advance it."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        self.error, self.done = error, True

    def free_draft_blocks(self) -> None:
        """Called when the scheduler frees this request's own blocks."""

    def release(self) -> None:
        """Drop what a finished request no longer needs."""


class LogitsRequest(Request):
    """Passes the logits of given tokens to `callback(first position, rows)`, a batch at a time."""

    def __init__(
        self, token_ids: list[int], start: int, callback: Callable[[int, Logits], None]
    ) -> None:
        super().__init__(token_ids, start)
        self._callback = callback

    def process_outputs(self, result: StepResult, draft_token_ids: list[int]) -> None:
        for row in result.logits:
            find_argmax(row)  # rejects logits that are not finite
        if len(result.logits):
            with allow_interrupts():
                self._callback(self.first_output_position, result.logits)
        self.first_output_position += len(result.logits)
        if self.first_output_position == len(self.token_ids):
            self.done = True
