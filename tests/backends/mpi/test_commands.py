"""The command line under mpiexec, including rank failures."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import llmrun
from llmrun.core.terminal import strip_control_characters
from llmrun.evaluation.perplexity import evaluate_perplexity, split_into_windows
from tests.tiny import HOST_ISAS

FIXTURES = Path(__file__).parents[2] / "fixtures"
MODEL = FIXTURES / "qwen3" / "model.gguf"
BEST_ISA = HOST_ISAS[0]
SAMPLING_PARAMS = {"temperature": 0, "max_tokens": 12}


def build_command(name, *options, model=MODEL, rank_count=1):
    return rank_count, "-m", "llmrun", name, model, "--backend", "mpi", *options


def find_errors(text):
    return [line for line in text.splitlines() if line.startswith("error:")]


@pytest.fixture(scope="module")
def expected():
    with llmrun.load(MODEL, backend="sequential") as model:
        return model.generate("once upon", raw=True, digest=True, **SAMPLING_PARAMS)


def start_server(mpi, **environment):
    job = mpi.start(build_command("serve", "--port", 0, rank_count=2), **environment)
    url = next(match[0] for line in job.stderr if (match := re.search(r"http://\S+", line)))
    return job, url


def test_ranks_may_differ_in_path_threads_and_isa(mpi, expected, tmp_path):
    copy = shutil.copy(MODEL, tmp_path / "copy.gguf")
    options = "-f", "-", "--raw", "-t", 0, "-n", 12, "--json", "--shares", "1,3"
    job = mpi.run(
        build_command("generate", *options, "--draft", MODEL),
        build_command("generate", *options, "--draft", copy, "--threads", 2, "--isa", "portable",
                model=copy),
        stdin="once upon",
    )  # fmt: skip
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["logits_digest"] == expected.logits_digest


def test_chat_matches_one_process_and_strips_control_characters(mpi, tmp_path):
    directory = shutil.copytree(FIXTURES / "qwen3" / "hf", tmp_path / "model")
    (directory / "chat_template.jinja").write_text(
        "{{ messages | map(attribute='content') | join }}"
    )
    job = mpi.run(
        build_command("chat", "-t", 0, "-n", 12, model=directory, rank_count=2),
        stdin="once\nupon\n",
    )
    with llmrun.load(directory, backend="sequential") as model:
        reply = model.generate("once", **SAMPLING_PARAMS).text
    assert job.returncode == 0, job.stderr
    assert reply.startswith("\x1b\x12") and "\x12" not in job.stdout
    assert strip_control_characters(reply) in job.stdout


def test_perplexity_matches_one_process(mpi):
    text, options = "Once upon a time. " * 20, ("-f", "-", "--window", 64, "--against", MODEL)
    job = mpi.run(build_command("perplexity", *options, "--json", rank_count=2), stdin=text)
    with llmrun.load(MODEL, backend="sequential") as model:
        expected = evaluate_perplexity(model, split_into_windows(model, text, 64))
    assert json.loads(job.stdout)["perplexity"] == expected.perplexity


@pytest.mark.parametrize(
    ("options", "categories"),
    [
        ((), {"parity", "stress", "requests"}),
        (("--split", "columns", "--reduce", "native"), {"tolerance"}),
    ],
)
def test_verify_passes_on_either_split(mpi, options, categories):
    job = mpi.run(
        build_command("verify", "--threads", 1, "--isa", BEST_ISA, "--json", *options, rank_count=2)
    )
    assert job.returncode == 0, job.stdout + job.stderr
    passed = [check for check in json.loads(job.stdout)["checks"] if check["status"] == "passed"]
    assert {check["name"].split(":")[0] for check in passed} == {
        *categories,
        "operations",
        "reference",
    }


def test_bench_reports_every_rank_including_an_empty_one(mpi):
    options = "--prefill", 0, "--decode", 4, "-r", 1, "--shares", "1,0", "--json"
    report = json.loads(mpi.run(build_command("bench", *options, rank_count=2)).stdout)
    (result,) = report["results"]
    assert [memory["weight_bytes"] > 0 for memory in report["rank_memory"]] == [True, False]
    assert result["bandwidth_share"] > 0
    full, empty = result["ranks"]
    assert full["bytes_sent"] > empty["bytes_sent"] > 0  # it still takes part in the embedding
    assert min(full["compute_seconds"], full["collective_seconds"]) > 0


def test_server_idles_responds_and_shuts_down(mpi, expected):
    job, url = start_server(mpi)
    ranks = mpi.list_rank_processes(job)
    time.sleep(0.5)
    start_times = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(2)
    assert all(sum(rank.cpu_times()[:2]) - start < 0.1 for rank, start in zip(ranks, start_times))

    body = json.dumps({"prompt": "once upon", **SAMPLING_PARAMS}).encode()
    request = urllib.request.Request(
        f"{url}/completions", body, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        assert json.load(response)["choices"][0]["text"] == expected.text
    for rank in ranks:
        rank.terminate()
    assert job.wait(30) == 0


def wait_until_exited(processes):
    for _ in range(100):
        _, alive = psutil.wait_procs(processes, 0.1)
        with suppress(psutil.NoSuchProcess):
            if all(process.status() == psutil.STATUS_ZOMBIE for process in alive):
                return True
    return False


@pytest.mark.parametrize("rank", [0, 1])
def test_killed_rank_aborts_the_job(mpi, rank):
    job, _ = start_server(mpi)
    ranks = mpi.list_rank_processes(job)
    ranks[rank].kill()
    assert job.wait(10) != 0 and wait_until_exited(ranks)


def test_unresponsive_rank_aborts_the_job_while_the_launcher_is_suspended(mpi):
    job, _ = start_server(mpi, LLMRUN_MPI_TIMEOUT="3")
    root, peer = mpi.list_rank_processes(job)
    launcher = root.parent()
    launcher.suspend()
    peer.suspend()
    assert wait_until_exited([root])
    launcher.resume()
    assert job.wait(10) != 0 and wait_until_exited([peer])
    assert "rank 1 has not responded" in job.stderr.read()


def copy_model_with_suffix(suffix, directory):
    path = directory / "changed.gguf"
    path.write_bytes(MODEL.read_bytes()[: -len(suffix)] + suffix)
    return path


@pytest.mark.parametrize("difference", ["option", "weights", "missing", "version"])
def test_inconsistent_ranks_report_the_difference_once(mpi, tmp_path, difference):
    root_command = peer_command = build_command("generate", "-i", "hi")
    if difference == "option":
        peer_command, pattern = (
            (*root_command, "--split", "columns"),
            "option split: rank 0 has 'rows', but rank 1",
        )
    elif difference == "weights":
        peer_command = build_command(
            "generate", "-i", "hi", model=copy_model_with_suffix(bytes(64), tmp_path)
        )
        pattern = "disagree on the model's tensor .* rank 1 has .*changed.gguf"
    elif difference == "missing":
        peer_command = build_command("generate", "-i", "hi", model=tmp_path / "absent.gguf")
        pattern = "rank 1 on .*absent.gguf: no such file"
    else:
        package = shutil.copytree(Path(llmrun.__file__).parent, tmp_path / "llmrun")
        (package / "newer.py").write_text("# one more line\n")
        start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import llmrun.__main__"
        peer_command, pattern = (
            (1, "-c", start, *root_command[3:]),
            "disagree on the version of llmrun",
        )
    job = mpi.run(root_command, peer_command)
    assert (job.returncode, job.stdout) == (1, "")
    (message,) = find_errors(job.stderr)
    assert re.search(pattern, message) and "Traceback" not in job.stderr


def test_error_in_one_shard_aborts_the_job(mpi, tmp_path):
    from safetensors.numpy import load_file, save_file

    directory = shutil.copytree(FIXTURES / "qwen3" / "hf", tmp_path / "model")
    tensors = load_file(directory / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1] = float("nan")
    save_file(tensors, directory / "model.safetensors")
    job = mpi.run(build_command("generate", "-i", "hi", model=directory, rank_count=2))
    (message,) = find_errors(job.stderr)
    assert job.returncode != 0 and re.search("rank 1 on .*holds NaN", message)


def test_startup_times_out_if_a_rank_never_starts(mpi):
    job = mpi.run(build_command("generate", "-i", "hi"), (1, "-c", "pass"), LLMRUN_MPI_TIMEOUT="1")
    assert job.returncode != 0 and "not every rank has started" in job.stderr


def test_missing_extra_is_reported():
    start = "import sys; sys.modules['mpi4py'] = None; import llmrun.__main__"
    arguments = [sys.executable, "-c", start, *build_command("generate", "-i", "hi")[3:]]
    result = subprocess.run(arguments, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and "pip install '.[mpi]'" in message
