"""Runs the smallest subset of the suite that can detect an injected fault."""

import re

import pytest

from llmrun.compiler.targets import get_host_targets
from llmrun.core.sweep import Sweep
from llmrun.verify import suite
from llmrun.verify.models import create_built_in_models

HOST_ISA = get_host_targets()[0].name
MODELS = {files.name: files for files in create_built_in_models()}


def find_failures(backend_name, model_name="heads-8", with_requests=False):
    """Return the detail of the first failure in each category, and of each request check."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suite, "CHUNK_SIZES", suite.CHUNK_SIZES[:1])
        if not with_requests:
            patch.setattr(suite.RequestChecks, "get_checks", lambda _: {})
        checks = suite.Suite(Sweep([3], [backend_name], [HOST_ISA])).run([MODELS[model_name]])
    failed = [check for check in reversed(checks) if check.status == "failed"]
    return {re.sub(r"(?<!requests):.*", "", check.name): check.detail for check in failed}
