"""Shared fixtures. Those with external data skip their test if the files are missing."""

import json
import os
import signal
from pathlib import Path

import pytest

from llmrun.core.errors import Error
from llmrun.core.progress import ignore_progress
from llmrun.engine.spec_decode.cost_model import CostModel
from llmrun.loader.hub import fetch_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A shell's background job ignores SIGINT, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def samples():
    """The directory of llama2.c checkpoints, tokenizers and expected outputs."""
    if not os.environ.get("LLMRUN_SAMPLES"):
        pytest.skip("LLMRUN_SAMPLES does not name the directory of sample files")
    return Path(os.environ["LLMRUN_SAMPLES"])


@pytest.fixture(scope="session")
def sample_outputs(samples):
    """The outputs of llama2.c that are recorded in the samples' expected.json."""
    return json.loads((samples / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def smollm():
    """The directory of the default model, downloaded if necessary."""
    try:
        return fetch_model(SMOLLM, ignore_progress)
    except Error as error:
        if os.environ.get("LLMRUN_REQUIRE_HUB"):
            raise
        pytest.skip(f"the model hub is unreachable ({error})")


@pytest.fixture
def zero_draft_cost(monkeypatch):
    """Keep proposers drafting, even with a draft model as large as its target."""
    monkeypatch.setattr(CostModel, "draft_step_cost", 0.0)
    monkeypatch.setattr(CostModel, "_compute_verification_cost", lambda self, draft_count: 0.0)
