"""The checks of the cuda backend. Only what ran on a real GPU is reported as passed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from llmrun.backends import Backend
from llmrun.backends.cuda.device import is_simulator_enabled
from llmrun.core.backend_config import BackendConfig
from llmrun.runtime.device import DeviceUnavailableError
from llmrun.verify.checks import Check, run_check
from llmrun.verify.parity import Baseline


def check_gpu(
    open_backend: Callable[[BackendConfig], Backend], baseline: Baseline,
    chunkings: Iterable[Sequence[int]], is_required: bool,
) -> Iterator[Check]:  # fmt: skip
    """A GPU has no thread count or instruction set to vary, so one backend runs every chunking."""
    try:
        backend = open_backend(BackendConfig("cuda"))
    except DeviceUnavailableError as reason:
        if is_required:
            raise
        yield Check("parity: cuda", "skipped", str(reason))
        return
    with backend:
        for sizes in chunkings:
            label = f"{sizes[0]}-{sizes[-1]}" if len(sizes) > 1 else sizes[0]
            check = partial(baseline.check_parity, backend, sizes)
            yield run_backend_check(backend, f"parity: cuda, chunks of {label}", check)
        yield run_backend_check(backend, "stress: cuda", partial(baseline.run_stress_test, backend))


def run_backend_check(backend: Backend, name: str, check: Callable[[], str]) -> Check:
    result = run_check(name, check)
    if backend.config.backend == "cuda" and is_simulator_enabled() and result.status == "passed":
        return replace(result, status="simulated")
    return result
