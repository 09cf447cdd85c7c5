import pytest

from llmrun.verify import parity


@pytest.fixture(autouse=True)
def shorten_stress_test(monkeypatch):
    monkeypatch.setattr(parity, "_STRESS_SECONDS", 0)
