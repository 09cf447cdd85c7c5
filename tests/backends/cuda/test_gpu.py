"""The parity scenarios on a real GPU. They skip where there is none."""

from functools import partial

import pytest

from llmrun.backends.cuda.backend import open_device
from llmrun.backends.cuda.device import is_simulator_enabled
from llmrun.runtime.device import DeviceUnavailableError
from tests import tiny
from tests.backends.scenarios import SCENARIOS


@pytest.fixture(scope="module")
def open_gpu_backend():
    if is_simulator_enabled():
        pytest.skip("NUMBA_ENABLE_CUDASIM is set")
    try:
        open_device()
    except DeviceUnavailableError as error:
        pytest.skip(str(error))
    return partial(tiny.create_backend, name="cuda")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(open_gpu_backend, name):
    SCENARIOS[name](open_gpu_backend)
