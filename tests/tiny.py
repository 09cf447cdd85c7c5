"""Small seeded models, and functions that run them."""

import hashlib

import numpy as np

from llmrun.api import Model
from llmrun.backends import open_backend
from llmrun.compiler.targets import get_host_targets
from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS, BackendConfig
from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig, RopeConfig
from llmrun.graph import Graph
from llmrun.loader import ModelFiles, create_random_checkpoint
from llmrun.models import build_graph
from llmrun.verify import runner

HOST_ISAS = [target.name for target in get_host_targets()]


def create_config(head_dim=16, n_layers=2, window=None, rope_dims=None, **changes):
    sizes = dict(dim=64, hidden_dim=96, n_heads=4, n_kv_heads=2, vocab_size=101, context=2048)
    return ModelConfig(
        **{"family": "llama", "norm_eps": 1e-5, **sizes, **changes},
        head_dim=head_dim,
        n_layers=n_layers,
        attention_scale=float(np.float32(1) / np.sqrt(np.float32(head_dim))),
        ropes=(RopeConfig(rope_dims or head_dim),) * n_layers,
        windows=(window,) * n_layers,
    )


def generate_token_ids(count, seed=0, vocab_size=101):
    return (np.random.PCG64(seed).random_raw(count) % vocab_size).tolist()


def create_backend(checkpoint, name="sequential", threads=None, isa=None, **options):
    graph = checkpoint if isinstance(checkpoint, Graph) else build_graph(checkpoint)
    return open_backend(graph, BackendConfig(name, threads, isa, **options))


def compute_logits(backend, ids, chunk=DEFAULT_BATCH_TOKENS):
    return runner.compute_logits(backend, ids, [chunk])


def find_op(backend, op_type):
    return next(op for op in backend.graph.ops if isinstance(op, op_type))


def read_buffer(backend, ids, buffer):
    """Return a buffer of the optimized graph as float64, with a row for each of `ids`."""
    index, op = next((i, op) for i, op in enumerate(backend.graph.ops) if buffer in op.outputs)
    chunks = runner.split_into_chunks(backend.graph, ids)
    rows = [
        backend.read_intermediates([chunk], index)[op.outputs.index(buffer)] for chunk in chunks
    ]
    return np.concatenate(rows).astype(np.float64)


def compute_digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def create_model(source=None, capacity=64, draft=None, threads=1, **options):
    """Return a `Model` without a tokenizer, from a checkpoint or a graph.

    Its KV budget is `capacity` times what the first block of a sequence needs; None is the default.
    """
    checkpoint = (
        source if isinstance(source, Checkpoint) else create_random_checkpoint(create_config())
    )
    batching = {"max_batch_tokens": options.pop("max_batch_tokens", 0)}
    sources = filter(None, (source or checkpoint, draft))
    backends = [create_backend(each, "threaded", threads, **batching) for each in sources]
    files = ModelFiles("tiny", checkpoint, (), lambda: None)
    kv_memory = capacity and capacity * sum(each.compute_cache_bytes(1) for each in backends)
    return Model(files, None, backends, kv_memory, **options)
