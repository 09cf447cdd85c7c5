"""The real hub client, against a mock hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from llmrun.core.errors import Error
from llmrun.core.progress import ignore_progress
from llmrun.loader import open_model
from llmrun.loader.hub import fetch_model
from tests.loader.models import FIXTURES, assert_same_weights, copy_gguf

REPOSITORY = "owner/tiny"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, urlsplit(self.path).path
        self.server.requests.append(path)
        name = path.removeprefix(f"/{REPOSITORY}/resolve/main/")
        if path == f"/api/models/{REPOSITORY}/tree/main":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
            self.send_reply(200, json.dumps(tree).encode())
        elif name in files:
            etag = hashlib.sha256(files[name]).hexdigest()
            self.send_reply(200, files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": "a" * 40})
        else:
            code = "GatedRepo" if "gated" in path else "RepoNotFound"
            self.send_reply(404, b"", {"X-Error-Code": code})

    do_HEAD = do_GET

    def send_reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            name = self.server.truncated_file
            is_truncated = name and self.path.endswith(name)
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in (FIXTURES / "llama/hf").iterdir()}
        server.requests, server.truncated_file = [], None
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_required_files_are_downloaded_once(hub, capfd):
    hub.files |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x", "m-Q8_0.gguf": b"x"}
    files = open_model(REPOSITORY)
    assert files.name == REPOSITORY
    assert files.load_vocabulary().size == 272
    assert_same_weights(files.checkpoint, open_model(FIXTURES / "llama/hf").checkpoint)
    fetched = {path.name for path in files.paths[0].parent.iterdir()}
    assert fetched == {path.name for path in (FIXTURES / "llama/hf").iterdir()}
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert open_model(REPOSITORY).paths == files.paths
    assert hub.requests == []

    files.paths[-1].unlink()  # as an interrupted download leaves it
    assert open_model(REPOSITORY).paths[-1].exists()


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model-00002-of-00003.safetensors"])
def test_truncated_download_fails_and_next_run_completes_it(hub, monkeypatch, file):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    hub.truncated_file = file
    with pytest.raises(Error, match="fetching it from the hub failed"):
        open_model(REPOSITORY)
    hub.truncated_file = None
    directory = open_model(REPOSITORY).paths[0].parent
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == hub.files


def download_with_another_tool(hub, excluded_files):
    for name in hub.files.keys() - excluded_files:
        hf_hub_download(REPOSITORY, name)


@pytest.mark.parametrize(
    "file", ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
)
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_failed_download_beside_cached_weights_is_retried(hub, monkeypatch, file, has_tokenizer):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.files |= {"chat_template.jinja": b"template", "generation_config.json": b"{} "}
    download_with_another_tool(hub, {file} if has_tokenizer else {file, "tokenizer.model"})
    hub.truncated_file = file
    for is_offline in (False, False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(Error, match="fetching it from the hub failed"):
            open_model(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.truncated_file = None
    files = open_model(REPOSITORY)
    assert files.load_vocabulary().templates == {"default": "template"}
    assert (files.paths[0].parent / file).read_bytes() == hub.files[file]


def test_complete_snapshot_from_another_tool_is_verified_once(hub):
    download_with_another_tool(hub, set())
    hub.requests.clear()
    assert open_model(REPOSITORY).paths == open_model(REPOSITORY).paths
    assert hub.requests == [f"/api/models/{REPOSITORY}/tree/main"]


def test_unverified_snapshot_requires_tokenizer_config_when_listing_fails(hub, monkeypatch):
    def fail_listing(*args):
        raise ConnectionError("unreachable")

    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", fail_listing)
    download_with_another_tool(hub, {"tokenizer_config.json"})
    with pytest.raises(Error, match="unreachable"):
        open_model(REPOSITORY)
    download_with_another_tool(hub, set())
    assert open_model(REPOSITORY).load_vocabulary().size == 272


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_vocab_json_is_downloaded_only_without_another_tokenizer(hub, has_tokenizer):
    hub.files |= {"vocab.json": b"{}", "merges.txt": b"a b", "adapter_config.json": b"{ }"}
    if not has_tokenizer:
        del hub.files["tokenizer.model"]
    file_names = {path.name for path in fetch_model(REPOSITORY, ignore_progress).iterdir()}
    assert hub.files.keys() - file_names == (
        {"vocab.json", "merges.txt"} if has_tokenizer else set()
    )


def test_additional_templates_are_downloaded(hub):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"with tools"
    assert open_model(REPOSITORY).load_vocabulary().templates == {"tool_use": "with tools"}


def test_type_suffix_selects_gguf_with_all_shards(hub, tmp_path):
    (tmp_path / "split").mkdir()
    copy_gguf("qwen3", tmp_path / "split/tiny-f16.gguf", split_max_tensors=16)
    padded = (FIXTURES / "llama/model.gguf").read_bytes() + bytes(2 << 20)
    hub.files = {f"F16/{path.name}": path.read_bytes() for path in (tmp_path / "split").iterdir()}
    hub.files |= {"tiny.BF16.gguf": padded, "mmproj-F16.gguf": b"x"}

    assert len(open_model(f"{REPOSITORY}:F16").paths) == 2
    reports = []
    files = open_model(f"{REPOSITORY}:bf16", progress=lambda *report: reports.append(report))
    assert files.checkpoint.config.family == "llama"
    assert reports[0] == ("Downloading tiny.BF16.gguf", 0, len(padded))
    assert reports[-1] == ("Downloading tiny.BF16.gguf", len(padded), len(padded))

    hub.requests.clear()
    assert open_model(f"{REPOSITORY}:f16").checkpoint.config.family == "qwen3"
    assert hub.requests == []
    with pytest.raises(Error, match=r"no GGUF file of type Q4_0; it has .*tiny.BF16.gguf"):
        open_model(f"{REPOSITORY}:Q4_0")
    with pytest.raises(Error, match="add a type"):
        open_model(REPOSITORY)


def test_unsupported_architecture_is_rejected_before_weights_download(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(Error, match="mamba"):
        open_model(REPOSITORY)
    assert not any("safetensors" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/other", "not a file or directory, and the hub has no such model"),
        ("owner/gated", "accept its terms"),
        ("no-slash", "neither a file or directory nor a hub name"),
        ("Why is the sky blue?", "put -i before it"),
    ],
)
def test_lookup_error_mentions_path_and_hub(hub, name, message):
    with pytest.raises(Error, match=message):
        open_model(name)


def test_offline_mode_opens_only_cached_models(hub, monkeypatch):
    del hub.files["tokenizer.model"]
    open_model(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(REPOSITORY).load_vocabulary() is None
    with pytest.raises(Error, match=r"not a file or directory, and fetching .* offline"):
        open_model("owner/other")
