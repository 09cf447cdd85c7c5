"""The two kinds of `Drafter`: a smaller model, and a head on the target's hidden state."""

from collections.abc import Hashable

import numpy as np

from llmrun.core.batch import Floats, OutputKind
from llmrun.engine.cache.manager import BlockTable, CacheManager
from llmrun.engine.sampler import Logits
from llmrun.runtime.backend import DeviceBackend


class _CachedDrafter:
    """Holds the draft backend's own cache blocks."""

    def __init__(self, cache: CacheManager, vocab_size: int) -> None:
        self._cache, self._graph = cache, cache.backend.graph
        # Models with the same tokens may still pad their embeddings to different sizes.
        self._vocab_size = min(vocab_size, self._graph.vocab_size)
        self._table: BlockTable | None = None
        self._next_position = self.step_count = 0

    def free_blocks(self) -> None:
        table, self._table = self._table, None
        if table:
            self._cache.free(table)

    def _reserve(self, token_ids: list[int], start: int) -> bool:
        """Return whether the draft backend can run these tokens, and allocate for them."""
        self._next_position = end = start + len(token_ids)
        if end > self._graph.context_length or max(token_ids) >= self._vocab_size:
            return False
        self.step_count += 1
        return self._table is not None and self._cache.extend(self._table, start, end)


class DraftModel(_CachedDrafter):
    def __init__(self, cache: CacheManager, vocab_size: int, cache_salt: Hashable) -> None:
        super().__init__(cache, vocab_size)
        self._cache_salt = cache_salt

    def start_draft(self, token_ids: list[int], target_table: BlockTable) -> Logits | None:
        if len(token_ids) > self._graph.context_length:
            self.free_blocks()
            return None
        table = self._table = self._table or self._cache.allocate_blocks(
            token_ids, len(token_ids) - 1, self._cache_salt
        )
        # After an interrupted step, the last token has been computed already.
        if table is None or (start := table.computed_token_count) == len(token_ids):
            return None
        chunk = token_ids[start : start + self._cache.backend.config.max_batch_tokens]
        is_last_chunk = start + len(chunk) == len(token_ids)  # a long prompt takes many calls
        if not self._reserve(chunk, start):
            return None
        logits = self._cache.backend.step([table.schedule(chunk, start, is_last_chunk)]).logits
        self._cache.commit(table, token_ids, start + len(chunk))
        return logits[0, : self._vocab_size] if is_last_chunk else None

    def continue_draft(self, token_id: int) -> Logits | None:
        if not (self._reserve([token_id], start := self._next_position) and self._table):
            return None
        result = self._cache.backend.step([self._table.schedule([token_id], start, 1)])
        return result.logits[0, : self._vocab_size]


class DraftHead(_CachedDrafter):
    """Predicts a token from the previous one and the hidden state that produced that.

    A head with a KV cache of its own attends only to the reply, so it adds nothing to a prefill.
    One without reads the target's cache, always from the target's last position.
    """

    def __init__(self, cache: CacheManager, vocab_size: int) -> None:
        super().__init__(cache, vocab_size)
        assert isinstance(cache.backend, DeviceBackend)
        self._backend = cache.backend
        self._pending_rows: list[Floats] = []  # for the last tokens, which it has not run yet
        self._length = 0  # of its own sequence, without draft tokens

    def record_hidden_states(self, rows: Floats) -> None:
        """Take the target's hidden state that produced each new token."""
        max_count = self._backend.config.max_batch_tokens if self._graph.cache_groups else 1
        self._pending_rows = [*self._pending_rows, *rows.copy()][-max_count:]

    def start_draft(self, token_ids: list[int], target_table: BlockTable) -> Logits | None:
        rows, self._pending_rows, self._target_table = self._pending_rows, [], target_table
        if not rows:  # a step was interrupted
            return None
        if self._table is None:  # its blocks are never committed, so no other request finds them
            self._table, self._length = self._cache.allocate_blocks([0], 0), 0
        start, self._length = self._length, self._length + len(rows)
        return self._step(token_ids[-len(rows) :], np.array(rows), start)

    def continue_draft(self, token_id: int) -> Logits | None:
        return self._step([token_id], self._last_hidden_state, self._next_position)

    def _step(self, token_ids: list[int], hidden_states: Floats, start: int) -> Logits | None:
        if not (self._reserve(token_ids, start) and (table := self._table)):
            self.free_blocks()  # its sequence would have a gap
            return None
        if (target := self._graph.target) and not self._graph.cache_groups:
            table, start = self._target_table, self._target_table.computed_token_count - 1
            groups = zip(target.cache_groups, table.block_ids)
            if any(group.get_keys(start, start + 1)[0] not in ids for group, ids in groups):
                return None  # a sliding window has just released its first position
        self._backend.workspace.hidden_states = hidden_states
        kinds = OutputKind.LOGITS, OutputKind.EMBEDDINGS
        result = self._backend.step([table.schedule(token_ids, start, 1)], kinds)
        self._last_hidden_state = result.embeddings.copy()
        return result.logits[0, : self._vocab_size]
