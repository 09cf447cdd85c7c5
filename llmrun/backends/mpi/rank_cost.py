"""What a rank spent on its steps. This imports no MPI library."""

from dataclasses import astuple, dataclass


@dataclass
class RankCost:
    compute_seconds: float = 0.0
    collective_seconds: float = 0.0  # includes waiting for slower ranks
    bytes_sent: float = 0

    def divide(self, count: int) -> "RankCost":
        return RankCost(*(total / count for total in astuple(self)))
