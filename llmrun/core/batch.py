"""The input and output of one step. Prefill, decode and draft verification are all batches."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KV_BLOCK_SIZE = 256  # positions in a block of the KV cache

type Floats = NDArray[np.float32]
type BlockIds = Mapping[int, int] | Sequence[int]
"""Block ids by key. Each cache group defines its keys; see `graph.caches`."""


class OutputKind(StrEnum):
    """What a step returns for the output rows."""

    LOGITS = "logits"
    TOKENS = "token_ids"  # greedy token ids, chosen on the device
    EMBEDDINGS = "embeddings"


class ScheduledSequence(NamedTuple):
    """The next tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first token
    block_tables: Sequence[BlockIds]  # one for each cache group
    output_count: int  # how many of the last tokens need an output

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


type Batch = Sequence[ScheduledSequence]


class StepResult(NamedTuple):
    """The requested outputs: a row for each output row, in batch order, until the next step."""

    logits: Floats = np.empty((0, 0), np.float32)
    token_ids: NDArray[np.int32] = np.empty((0, 1), np.int32)  # -1 for non-finite logits
    embeddings: Floats = np.empty((0, 0), np.float32)

    def slice_rows(self, start: int, end: int) -> "StepResult":
        logits, token_ids, embeddings = self
        if not start and end >= max(map(len, self)):
            return self
        return StepResult(logits[start:end], token_ids[start:end], embeddings[start:end])


def count_blocks(position_count: int) -> int:
    return -(-position_count // KV_BLOCK_SIZE)
