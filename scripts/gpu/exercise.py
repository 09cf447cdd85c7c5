"""Run the kernels on both matmul paths and across two KV blocks, for compute-sanitizer."""

from llmrun.backends import open_backend
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import KV_BLOCK_SIZE, OutputKind, ScheduledSequence
from llmrun.models import build_graph
from llmrun.verify.models import create_built_in_models

START = KV_BLOCK_SIZE - 4  # earlier positions stay zero, since racecheck is too slow to fill them

for files in create_built_in_models():
    with open_backend(build_graph(files.checkpoint), BackendConfig("cuda")) as backend:
        block_tables = [[0, 1]] * len(backend.graph.cache_groups)
        for row_count in (1, 8, 43):
            sequence = ScheduledSequence(range(row_count), START, block_tables, row_count)
            backend.step([sequence], (OutputKind.LOGITS, OutputKind.TOKENS))
    print(f"ran {files.name}", flush=True)
