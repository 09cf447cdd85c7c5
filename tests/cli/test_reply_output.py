"""Output of `generate` and `chat`: reasoning, JSON keys, truncation and context limits."""

import json
import shutil
from itertools import cycle

import numpy as np
import pytest

import llmrun
from llmrun.api import Model
from llmrun.engine.sampler import Sampler

REPLY_KEYS = {
    "text", "content", "reasoning", "tool_calls", "tokens", "prompt_tokens", "finish_reason",
    "seed", "logits_digest", "timings",
}  # fmt: skip
TIMING_KEYS = {
    "prompt_tokens", "cached_tokens", "prompt_seconds", "generated_tokens", "decode_seconds",
    "guessed_tokens", "accepted_tokens", "prefill_tokens_per_s", "decode_tokens_per_s",
}  # fmt: skip
SCHEMA = b'{"const": {"name": "Ada Lovelace"}}'


@pytest.fixture
def schema_file(tmp_path):
    (tmp_path / "schema.json").write_bytes(SCHEMA)
    return tmp_path / "schema.json"


@pytest.fixture
def reasoning_model(chat_model, tmp_path, monkeypatch):
    """Its template opens `<think>`, and it generates a fixed reply wherever a grammar allows it."""
    directory = shutil.copytree(chat_model, tmp_path / "model")
    template = directory / "chat_template.jinja"
    template.write_text(template.read_text() + "<think>")
    with llmrun.load(directory) as model:
        token_ids = model.tokenizer.encode_continuation("Maybe 5.</think>42")
        script = cycle([*token_ids, min(model.tokenizer.end_ids)])

    def choose_scripted_token(sampler, logits, position):
        token_id = next(script)
        return token_id if np.isfinite(logits[token_id]) else int(logits.argmax())

    monkeypatch.setattr(Sampler, "sample_token", choose_scripted_token)
    return directory


@pytest.mark.parametrize("flags", [[], ["--schema", "-"]])
def test_generate_prints_content_on_stdout_and_reasoning_on_stderr(run_cli, reasoning_model, flags):
    arguments = ["generate", reasoning_model, "-i", "Q", "--no-speculate", "--no-stdin", *flags]
    result = run_cli(*arguments, stdin=b'{"type": "integer"}')
    assert (result.exit_code, result.stdout) == (0, "42\n")
    assert result.stderr.startswith("Maybe 5.\n")
    result = run_cli(*arguments, "--json", stdin=b'{"type": "integer"}').json()
    assert (result["content"], result["reasoning"]) == ("42", "Maybe 5.")


def test_chat_keeps_reasoning_out_of_stdout_and_history(run_cli, reasoning_model, monkeypatch):
    prompts, stream = [], Model.stream

    def record_prompt(model, prompt, **options):
        prompts.append(prompt)
        return stream(model, prompt, **options)

    monkeypatch.setattr(Model, "stream", record_prompt)
    result = run_cli("chat", reasoning_model, "--no-speculate", stdin=b"one\ntwo\n")
    assert (result.exit_code, result.stdout) == (0, "42\n42\n")
    assert result.stderr.count("Maybe 5.\n") == 2
    assert [message["content"] for message in prompts[-1]] == ["one", "42", "two"]


def test_json_keys(run_cli, chat_model):
    result = run_cli("generate", chat_model, "-i", "Hi", "-n", 2, "--json").json()
    assert (result.keys(), result["timings"].keys()) == (REPLY_KEYS, TIMING_KEYS)
    request = b'{"id": 7, "prompt": "Hi", "logprobs": 2}'
    result = run_cli("generate", chat_model, "--batch", "-", "-n", 2, stdin=request).json()
    assert result.keys() == REPLY_KEYS | {"id", "logprobs"}
    assert result["logprobs"][0].keys() == {"token", "logprob", "top"}
    assert [len(pair) for pair in result["logprobs"][0]["top"]] == [2, 2]


def test_batch_result_has_tool_calls(run_cli, chat_model):
    parameters = {"const": {"x": 1}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    request = {"prompt": "Hi", "tools": [tool], "tool_choice": "required", "seed": 0}
    stdin = json.dumps(request | {"parallel_tool_calls": False}).encode()
    (call,) = run_cli("generate", chat_model, "--batch", "-", stdin=stdin).json()["tool_calls"]
    assert call.keys() == {"id", "name", "arguments"}
    assert (call["name"], json.loads(call["arguments"])) == ("f", {"x": 1})


def test_model_sampling_defaults_apply_unless_a_flag_is_given(run_cli, chat_model, tmp_path):
    directory = shutil.copytree(chat_model, tmp_path / "model")
    defaults = {"do_sample": True, "repetition_penalty": 3.0, "min_p": 0.5}
    (directory / "generation_config.json").write_text(json.dumps(defaults))

    def generate_tokens(*flags):
        flags = ["-i", "Hi", "-n", 24, "-s", 1, "--ignore-eos", "--json", *flags]
        return run_cli("generate", directory, *flags).json()["tokens"]

    tokens = generate_tokens()
    assert tokens == generate_tokens("--repeat-penalty", 3, "--min-p", 0.5)
    assert tokens != generate_tokens("--repeat-penalty", 1)
    assert tokens != generate_tokens("--min-p", 0)


@pytest.mark.parametrize("json_flags", [[], ["--json"]])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-n", 4], "max_tokens=4"),
        (["--context", 8], "the context length of 8 tokens"),
        (["--stop", "Love"], "the stop string 'Love'"),
    ],
)
def test_truncated_json_is_an_error(run_cli, base_model, schema_file, flags, cause, json_flags):
    result = run_cli(
        "generate", base_model, "-i", "a", "--schema", schema_file, *flags, *json_flags
    )
    assert result.exit_code == 1
    assert result.stderr.endswith(f"error: the JSON output was truncated by {cause}\n")
    if json_flags:
        assert cause in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("flags", [["-n", 2], ["--stop", 3]])
def test_truncated_number_is_an_error_although_it_parses(run_cli, base_model, flags):
    result = run_cli("generate", base_model, *flags, "--schema", "-", stdin=b'{"const": 12345}')
    assert (result.exit_code, result.stdout) == (1, "12\n")


def test_complete_json_is_not_an_error(run_cli, base_model, schema_file):
    arguments = ["generate", base_model, "--schema", schema_file, "-s", 0, "--stop", "never"]
    token_count = len(run_cli(*arguments, "--json").json()["tokens"])
    assert run_cli(*arguments, "-n", token_count).json() == {"name": "Ada Lovelace"}
    assert run_cli(*arguments, "-i", "a", "--echo").exit_code == 0


def test_truncated_json_fails_its_batch_request(run_cli, base_model, schema_file):
    stdin = b'"a"\n{"prompt": "b", "max_tokens": 100}\n"c"'
    result = run_cli(
        "generate", base_model, "--batch", "-", "--schema", schema_file, "-n", 4, stdin=stdin
    )
    results = [json.loads(line) for line in result.stdout.splitlines()]
    assert ["error" in line_result for line_result in results] == [True, False, True]
    assert results[0].keys() == REPLY_KEYS | {"error"}
    assert result.exit_code == 1
    assert "1 answered" in result.stderr
    assert "2 of 3 requests failed, first stdin, line 1: the JSON output was trunc" in result.stderr


def test_batch_reports_truncation_only_for_constrained_output(run_cli, chat_model):
    tools = [{"type": "function", "function": {"name": "f"}}]
    requests = [{"grammar": 'start: "abc"', "stop": "b", "max_tokens": 9}]
    for mode in ("required", "auto"):
        tool_choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        requests.append({"tools": tools, "tool_choice": tool_choice})
    stdin = "\n".join(json.dumps({"prompt": "a", **request}) for request in requests).encode()
    result = run_cli("generate", chat_model, "--batch", "-", "-n", 1, "-s", 0, stdin=stdin)
    assert [json.loads(line).get("error") for line in result.stdout.splitlines()] == [
        "the constrained output was truncated by the stop string 'b'",
        "the constrained output was truncated by max_tokens=1",
        None,
    ]


@pytest.mark.parametrize("command", [["generate"], ["generate", "--batch", "-"], ["chat"]])
def test_kv_budget_is_reported_when_it_truncates_a_reply(run_cli, chat_model, monkeypatch, command):
    with llmrun.load(chat_model) as model:
        budget, model_context = model.backend.compute_cache_bytes(1), model.context
    stream = Model.stream
    monkeypatch.setattr(
        Model, "stream", lambda *args, **kwargs: stream(*args, **kwargs | {"ignore_eos": True})
    )

    def get_stderr(*flags):
        return run_cli(*command, chat_model, "-s", 0, *flags, stdin=b'"Hi"\n').stderr

    assert f"of {model_context} tokens; increase --kv-memory" in get_stderr("--kv-memory", budget)
    assert "--kv-memory" not in get_stderr("--kv-memory", budget, "-n", 2)
    assert "--kv-memory" not in get_stderr("--context", 40)
