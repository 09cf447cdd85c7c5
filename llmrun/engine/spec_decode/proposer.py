"""Decides, for one request, whether to draft and with what."""

from typing import Protocol

import numpy as np

from llmrun.engine.cache.manager import BlockTable
from llmrun.engine.sampler import Logits, Sampler
from llmrun.engine.spec_decode.cost_model import CostModel
from llmrun.engine.spec_decode.ngram import NgramIndex

# The balance is the time that drafts have saved, in decode steps. Drafting pauses while it is
# negative, so drafts that are always rejected cost only the allowance.
_ALLOWANCE_PER_STEP = 0.02
_MAX_BALANCE = 8.0
_SMOOTHING = 0.05  # of the moving averages


class Drafter(Protocol):
    """Runs a draft model or a draft head for one request."""

    step_count: int  # the steps that it has run

    def start_draft(self, token_ids: list[int], target_table: BlockTable) -> Logits | None:
        """Return the logits of the token after `token_ids`, or None if it cannot yet."""

    def continue_draft(self, token_id: int) -> Logits | None: ...

    def free_blocks(self) -> None: ...


class Proposer:
    """Proposes an n-gram match if there is one, and otherwise asks any drafter.

    The drafter's tokens are sampled with the same random numbers as the target's.
    """

    def __init__(
        self, costs: CostModel, sampler: Sampler | None = None, drafter: Drafter | None = None
    ) -> None:
        self._costs, self._sampler, self.drafter = costs, sampler, drafter
        self._ngrams, self._balance = NgramIndex(), costs.initial_balance
        self._uncertainties: list[float] = []  # of the last drafts, if the drafter made them
        self._rejection_rate = self._mean_uncertainty = 0.3  # their ratio calibrates uncertainty

    def propose_tokens(self, token_ids: list[int], max_count: int, table: BlockTable) -> list[int]:
        self._balance = min(self._balance + _ALLOWANCE_PER_STEP, _MAX_BALANCE)
        self._uncertainties = []
        if self._balance < 0:
            return []
        if (drafts := self._ngrams.propose_tokens(token_ids, max_count)) or not self.drafter:
            return drafts
        try:
            return self._run_drafter(self.drafter, token_ids, max_count, table)
        except Exception:  # such as NaN logits; the reply does not depend on drafts
            self.free_blocks()
            self.drafter = None
            return []

    def record_acceptance(self, draft_count: int, accepted_count: int) -> None:
        self._balance += accepted_count - self._costs.get_verification_cost(draft_count)
        if not self._uncertainties:
            self._ngrams.record_acceptance(draft_count, accepted_count)
        for index, uncertainty in enumerate(self._uncertainties[: accepted_count + 1]):
            self._rejection_rate += _SMOOTHING * ((index == accepted_count) - self._rejection_rate)
            self._mean_uncertainty += _SMOOTHING * (uncertainty - self._mean_uncertainty)

    def free_blocks(self) -> None:
        if self.drafter:
            self._costs.initial_balance = min(0.0, self._balance)
            self.drafter.free_blocks()

    def _run_drafter(
        self, drafter: Drafter, token_ids: list[int], max_count: int, table: BlockTable
    ) -> list[int]:
        """Draft while the chance that another token is accepted exceeds its cost."""
        assert self._sampler
        drafts: list[int] = []
        costs, probability, first_step = self._costs, 1.0, drafter.step_count
        logits = drafter.start_draft(token_ids, table)
        while logits is not None:
            drafts.append(self._sampler.sample_token(logits, len(token_ids) + len(drafts)))
            self._uncertainties.append(uncertainty := _compute_uncertainty(logits))
            probability *= 1 - uncertainty * self._rejection_rate / self._mean_uncertainty
            current, extended = map(costs.get_verification_cost, (len(drafts), len(drafts) + 1))
            next_cost = costs.draft_step_cost + extended - current
            if len(drafts) == max_count or probability * (1 - self._rejection_rate) < next_cost:
                break
            logits = drafter.continue_draft(drafts[-1])
        self._balance -= (drafter.step_count - first_step) * costs.draft_step_cost
        return drafts


def _compute_uncertainty(logits: Logits) -> float:
    """Return the probability of all tokens but the argmax, which is never zero."""
    return max(0.01, 1 - 1 / float(np.exp(logits - logits.max()).sum()))
