"""Chat history, truncated to the model's context length."""

import secrets
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llmrun.api import Model, Stream
from llmrun.core.errors import ContextLengthError, Error
from llmrun.core.sampling_params import SamplingParams
from llmrun.tokenizer.prompts import encode_prompt

RESERVED_REPLY_TOKENS = 1024  # capped at a quarter of the context


@dataclass(frozen=True)
class Turn:
    user_text: str
    assistant_text: str


@dataclass
class Conversation:
    model: Model
    options: dict[str, Any]  # keyword arguments of `Model.stream`, including `system`
    turns: list[Turn] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.model.tokenizer.has_template:
            raise Error(f"{self.model.name} has no chat template; use `llmrun generate` with it")
        self._requested_seed = self.options.get("seed")
        self.reset()

    def reset(self) -> None:
        """Clear the history. All turns share one seed, so `--seed` reproduces the chat."""
        self.turns = []
        self.options["seed"] = (
            secrets.randbits(32) if self._requested_seed is None else self._requested_seed
        )

    def start_reply(self, user_text: str) -> tuple[Stream, int]:
        """Return the reply stream and the number of oldest turns dropped to fit the context.

        No turn is dropped if the request is rejected.
        """
        drop_count = self._count_turns_to_drop(user_text)
        stream = self.model.stream(self._build_messages(user_text, drop_count), **self.options)
        del self.turns[:drop_count]
        return stream, drop_count

    def _count_turns_to_drop(self, user_text: str) -> int:
        params, context = SamplingParams.from_keywords(self.options), self.model.context

        def fits_in(token_budget: int, drop_count: int) -> bool:
            messages = self._build_messages(user_text, drop_count)
            try:
                token_ids, _ = encode_prompt(messages, params, self.model.tokenizer, token_budget)
            except ContextLengthError:
                return False
            return len(token_ids) <= token_budget

        token_budget = context - min(params.max_tokens or RESERVED_REPLY_TOKENS, context // 4)
        if not self.turns or fits_in(token_budget, 0):
            return 0
        # Dropping a turn invalidates the prefix cache, so free enough tokens for several turns.
        return bisect_left(
            range(len(self.turns)), True, key=partial(fits_in, token_budget * 3 // 4)
        )

    def _build_messages(self, user_text: str, drop_count: int) -> list[dict[str, str]]:
        messages = []
        for turn in self.turns[drop_count:]:
            messages.append({"role": "user", "content": turn.user_text})
            messages.append({"role": "assistant", "content": turn.assistant_text})
        return [*messages, {"role": "user", "content": user_text}]
