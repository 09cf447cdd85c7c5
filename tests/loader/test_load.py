import os
import subprocess
import sys

import pytest

from llmrun.core.errors import Error
from llmrun.loader import open_model
from tests.loader.models import FIXTURES, copy_fixture_directory


@pytest.mark.parametrize(
    "name", ["./a/b", "/no/such", "~nobody-here/b", "a/b.gguf", "a/b.bin", "a/b.json", "here/b"]
)
def test_local_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("llmrun.loader.hub.fetch_model")
    with pytest.raises(Error, match="no such file or directory"):
        open_model(name)


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    copy_fixture_directory("qwen3", tmp_path / "mine")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_model("~/mine").name == "mine"


@pytest.mark.parametrize("random_weights", [False, True])
def test_model_name_is_the_unresolved_directory_name(random_weights, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(copy_fixture_directory("qwen3", tmp_path / "12fd25f7"))
    assert open_model(tmp_path / "link", random_weights=random_weights).name == "link"
    monkeypatch.chdir(tmp_path / "12fd25f7")
    assert open_model(".", random_weights=random_weights).name == "12fd25f7"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("qwen3", r"no config.json; pass the model file, such as .*model.gguf"),
        ("qwen3/hf/config.json", "has no weights"),
        ("qwen3/hf/model.safetensors", "pass its directory"),
        ("qwen3/expected.npz", "zip or PyTorch"),
        ("qwen3/hf/tokenizer.model", "neither a GGUF file nor a llama2.c checkpoint"),
    ],
)
def test_non_model_path_error_names_the_cause(path, message):
    with pytest.raises(Error, match=message):
        open_model(FIXTURES / path)


def test_fifo_model_file_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(Error, match="not a regular file"):
        open_model(tmp_path / "m.gguf")


def test_fifo_chat_template_is_rejected_without_blocking(tmp_path):
    directory = copy_fixture_directory("qwen3", tmp_path / "m")
    os.mkfifo(directory / "chat_template.jinja")
    with pytest.raises(Error, match=r"chat_template\.jinja is not a regular file"):
        open_model(directory).load_vocabulary()


def test_context_is_limited_to_the_model_maximum():
    directory = FIXTURES / "qwen3/hf"
    assert open_model(directory).checkpoint.config.context == 1024
    assert open_model(directory, context=7).checkpoint.config.context == 7
    assert (
        open_model(directory, context=5000, random_weights=True).checkpoint.config.context == 5000
    )
    with pytest.raises(Error, match=r"1,025 .* 1,024"):
        open_model(directory, context=1025)
    with pytest.raises(Error, match="not 0"):
        open_model(directory, context=0)


def test_open_model_does_not_import_slow_packages():
    program = (
        "import sys; from llmrun.loader import open_model;"
        "open_model(sys.argv[1]).load_vocabulary();"
        "assert not {'numba', 'gguf', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, FIXTURES / "qwen3/model.gguf"], check=True)
