"""Gemma 4's file layouts, its published shapes and its drafter."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from llmrun.core.errors import Error
from llmrun.graph import GraphBuilder, ops
from llmrun.graph.interpreter import evaluate_graph
from llmrun.loader import open_model
from llmrun.loader.export import write_model
from llmrun.models import build_graph, get_architecture
from tests.loader.models import FIXTURES, assert_same_weights, copy_fixture_directory, edit_tensors

ASSISTANT = FIXTURES / "gemma4/assistant"
SHAPES = FIXTURES.parent.parent / "models"


def open_checkpoint(path, **options):
    return open_model(path, **options).checkpoint


def build_target_and_draft_step(target, drafter):
    """Each row's draft step takes the target's token, hidden state and position of that row."""
    config = target.config
    graph = GraphBuilder(config.vocab_size, config.context)
    x, caches = get_architecture("gemma4").build_layers(graph, target)
    hidden = graph.rms_norm(x, target.weights["final_norm"], config.norm_eps)
    architecture = get_architecture(drafter.config.family)
    return graph, architecture.build_draft_step(graph, drafter, target, hidden, caches)


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
@pytest.mark.parametrize(("output_index", "array_name"), [(0, "draft_logits"), (1, "draft_hidden")])
def test_draft_step_matches_transformers(file, output_index, array_name):
    target, drafter = open_checkpoint(FIXTURES / "gemma4/hf"), open_checkpoint(ASSISTANT / file)
    recording = np.load(FIXTURES / "gemma4/expected.npz")
    positions = recording["draft_positions"]
    graph, outputs = build_target_and_draft_step(target, drafter)
    token_ids = recording["tokens"][: positions.max() + 1].tolist()
    actual = evaluate_graph(graph.build(outputs[output_index]), token_ids)[positions]
    np.testing.assert_allclose(actual, recording[array_name], atol=1e-4)


def test_drafter_cannot_run_alone():
    with pytest.raises(Error, match=r"is a drafter.*--draft"):
        build_graph(open_checkpoint(ASSISTANT / "hf"))


@pytest.mark.parametrize(
    ("target_name", "overrides", "message"),
    [
        ("gemma4-moe", {}, "head size is 16, not 32"),
        ("gemma4", {"target_dim": 64}, "hidden size is 64, not 32"),
        ("gemma4", {"vocab_size": 100}, "vocabulary size is 100, not 272"),
        ("gemma4", {"global_kv_head_count": 2}, "KV head count is 2, not 1"),
    ],
)
def test_drafter_rejects_another_target(target_name, overrides, message):
    drafter = open_checkpoint(ASSISTANT / "hf")
    drafter = replace(drafter, config=replace(drafter.config, **overrides))
    with pytest.raises(Error, match=message):
        build_target_and_draft_step(open_checkpoint(FIXTURES / target_name / "hf"), drafter)


def test_drafter_config_is_equal_in_every_format(tmp_path):
    files = open_model(ASSISTANT / "hf")
    write_model(files, tmp_path / "m.gguf")
    unified = shutil.copytree(ASSISTANT / "hf", tmp_path / "unified")
    path = unified / "config.json"
    path.write_text(path.read_text().replace('"gemma4_', '"gemma4_unified_'))
    for path in (tmp_path / "m.gguf", ASSISTANT / "model.gguf", unified):
        assert open_checkpoint(path).config == files.checkpoint.config


def test_unified_directory_loads_as_a_dense_text_model(tmp_path):
    def is_dense(name):
        return not any(part in name for part in ("experts", "router", "norm_1", "norm_2"))

    def nest_tensors(tensors):
        nested = {n.replace("model.", "model.language_model."): t for n, t in tensors.items()}
        return nested | {"model.vision_embedder.patch_ln1.weight": np.ones(4, np.float32)}

    dense = copy_fixture_directory("gemma4-moe", tmp_path / "dense", enable_moe_block=False)
    edit_tensors(dense, lambda old: {name: old[name] for name in filter(is_dense, old)})
    edit_tensors(unified := shutil.copytree(dense, tmp_path / "unified"), nest_tensors)
    text_config = json.loads((dense / "config.json").read_text())
    del text_config["hidden_size_per_layer_input"]  # whose default differs
    config = {"model_type": "gemma4_unified", "text_config": text_config}
    (unified / "config.json").write_text(json.dumps(config))
    actual, expected = open_checkpoint(unified), open_checkpoint(dense)
    assert actual.config == expected.config
    assert_same_weights(actual, expected)


def test_kv_sharing_that_llama_cpp_would_misread_is_not_exported(tmp_path):
    layer_types = [f"{name}_attention" for name in ("full", "sliding", "sliding", "full")]
    directory = copy_fixture_directory("gemma4", tmp_path / "m", layer_types=layer_types)
    with pytest.raises(Error, match="shared KV layers"):
        write_model(open_model(directory, random_weights=True), tmp_path / "m.gguf")


def test_e2b_has_15_caches_and_reads_its_per_layer_table_on_demand():
    checkpoint = open_checkpoint(SHAPES / "gemma-4-e2b.json", random_weights=True)
    graph_ops = build_graph(checkpoint).ops
    caches = [op.cache for op in graph_ops if isinstance(op, ops.Attention)]
    assert len(set(caches)) == 15
    assert caches[15:] == [*[caches[13]] * 4, caches[14]] * 4
    assert (caches[13].head_dim, caches[14].head_dim) == (256, 512)
    (embedding,) = (op for op in graph_ops if isinstance(op, ops.OnDemandEmbedding))
    assert embedding.table.shape == (262144, 35 * 256)
