"""Resolves the model names in requests."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from llmrun.api import Model
from llmrun.server.errors import APIError

WILDCARD_NAME = "any"


class ServedModel(NamedTuple):
    name: str  # the name that responses report
    model: Model


class ModelRegistry:
    """Names are only looked up here, ignoring case: a request never opens or downloads a file.

    `served_names` are listed after the model's own name. `unlisted_names` are only resolved.
    """

    def __init__(
        self, model: Model, served_names: Iterable[str] = (), unlisted_names: Iterable[str] = ()
    ) -> None:
        self.created_at = int(time.time())
        self.max_context = model.context
        self._listed: dict[str, ServedModel] = {}
        for name in (model.name, *served_names):
            self._listed.setdefault(name.casefold(), ServedModel(name, model))
        default = ServedModel(model.name, model)
        unlisted = {name.casefold(): default for name in ("", WILDCARD_NAME, *unlisted_names)}
        self._by_name = unlisted | self._listed

    def list_models(self) -> list[ServedModel]:
        return list(self._listed.values())

    def resolve_name(self, name: str) -> ServedModel:
        """An empty `name` selects the default model."""
        if served := self._by_name.get(name.casefold()):
            return served
        names = ", ".join(repr(served.name) for served in self._listed.values())
        raise APIError(
            f"the model {name[:200]!r} is not served here; use {names} or {WILDCARD_NAME!r}, "
            "or add the name with --served-model-name",
            404,
            param="model",
            code="model_not_found",
        )
