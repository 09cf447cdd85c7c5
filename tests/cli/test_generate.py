import json
import os
import pty
import re
from contextlib import suppress

import pytest

import llmrun

BOM = b"\xef\xbb\xbf"
SCHEMA = {
    "type": "object",
    "properties": {"café": {"type": "boolean"}},
    "required": ["café"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(chat_model):
    with llmrun.load(chat_model) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("flags", "kwargs"),
    [
        ([], {}),
        (["-t", 1.5, "-p", 0.5], {"temperature": 1.5, "top_p": 0.5}),
        (["--top-k", 3], {"top_k": 3}),
        (["--min-p", 0.6], {"min_p": 0.6}),
        (["-t", 0, "--repeat-penalty", 3], {"temperature": 0, "repeat_penalty": 3}),
        (["--raw", "--echo"], {"raw": True, "echo": True}),
        (["-y", "Be brief"], {"system": "Be brief"}),
        (["--no-speculate", "--backend", "batched", "--threads", 3], {}),
    ],
)
def test_flags_map_to_api_keyword_arguments(run_cli, chat_model, model, flags, kwargs):
    result = run_cli("generate", chat_model, "-i", "Hi", "-n", 24, "-s", 7, "--json", *flags).json()
    reply = model.generate("Hi", max_tokens=24, seed=7, digest=True, **kwargs)
    for key in ("text", "tokens", "prompt_tokens", "finish_reason", "seed", "logits_digest"):
        assert result[key] == getattr(reply, key)
    assert result["timings"]["generated_tokens"] == len(reply.tokens)


def test_stdout_is_the_content_and_the_printed_seed_reproduces_it(run_cli, chat_model, model):
    result = run_cli("generate", chat_model, "-i", "Hi", "-n", 30)
    seed = int(re.search(r"seed (\d+)", result.stderr)[1])
    assert result.stdout == model.generate("Hi", max_tokens=30, seed=seed).content + "\n"


def test_first_matching_stop_string_ends_the_output(run_cli, chat_model, model):
    text = model.generate("Hi", max_tokens=60, seed=1, ignore_eos=True).text
    stop = next(character for character in text[10:] if character.isalnum())
    flags = ["-s", 1, "-n", 60, "--ignore-eos", "--stop", stop, "--stop", "never"]
    assert (
        run_cli("generate", chat_model, "-i", "Hi", *flags).stdout == text.partition(stop)[0] + "\n"
    )


def test_draft_model_is_used_and_preserves_logits(run_cli, chat_model, zero_draft_cost):
    arguments = ["generate", chat_model, "-i", "Hi", "-n", 40, "-s", 3, "--ignore-eos", "--json"]
    baseline, drafted = (
        run_cli(*arguments).json(),
        run_cli(*arguments, "--draft", chat_model).json(),
    )
    assert drafted["logits_digest"] == baseline["logits_digest"]
    assert drafted["timings"]["accepted_tokens"] > 20


def test_no_think_reaches_the_template(run_cli, base_model, tmp_path):
    for file in base_model.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "chat_template.jinja").write_text("thinking={{ enable_thinking }}")
    assert (
        run_cli("generate", tmp_path, "--no-think", "--echo", "-n", 0).stdout == "thinking=False\n"
    )


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("-f", "café".encode("latin-1"), "stdin is not UTF-8 text (at byte 3)"),
        ("-f", b"\n", "stdin is empty"),
        ("-f", b"x" * 5000, "the prompt has 5002 tokens"),
        ("-f", b"x" * 2_000_000, "the prompt has more than 1024 tokens"),
        ("--schema", b"{'type': 1}", "stdin is not valid JSON"),
        ("--schema", b"[" * 100_000, "stdin is not valid JSON"),
        ("--schema", b"[]", "must contain a JSON schema"),
        ("--batch", b"\n\n", "no requests"),
        ("--batch", b'"fine"\n\n{"prompt": ', "stdin, line 3 is not valid JSON"),
        ("--batch", b'{"text": "a"}', 'line 1 must have either "prompt" or "messages"'),
        ("--batch", b'{"prompt": "a", "top_p": 9}', "line 1: top_p"),
        ("--batch", b'{"prompt": "a", "colour": 1}', "line 1: there is no option 'colour'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_input_files_are_rejected_with_the_cause(run_cli, base_model, flag, content, cause):
    result = run_cli("generate", base_model, flag, "-", stdin=content)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_schema_constrains_the_reply(run_cli, chat_model):
    schema_bytes = BOM + json.dumps(SCHEMA, ensure_ascii=False).encode()
    reply = run_cli("generate", chat_model, "-i", "Hi", "--schema", "-", stdin=schema_bytes).json()
    assert reply in ({"café": True}, {"café": False})


def test_batch_results_equal_unbatched_results_in_request_order(run_cli, chat_model, model):
    requests = [{"prompt": f"n\u2028{n}", "max_tokens": 9 - n % 9, "id": n} for n in range(200)]
    messages = [{"role": "user", "content": "Hi"}]
    lines = [*requests, {"messages": messages, "seed": 6}, {"prompt": [10**6]}, "bare"]
    text = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    result = run_cli("generate", chat_model, "--batch", "-", "-s", 5, "-n", 4, stdin=text.encode())
    *results, chat_result, rejected_result, string_result = map(
        json.loads, result.stdout.split("\n")[:-1]
    )

    assert [line_result["id"] for line_result in results] == list(range(200))
    for request, line_result in zip(requests, results):
        unbatched = model.generate(request["prompt"], seed=5, max_tokens=request["max_tokens"])
        assert line_result["tokens"] == unbatched.tokens
    assert chat_result["tokens"] == model.generate(messages, seed=6, max_tokens=4).tokens
    assert string_result["tokens"] == model.generate("bare", seed=5, max_tokens=4).tokens
    assert "outside the vocabulary" in rejected_result["error"]
    assert result.exit_code == 1
    assert "1 of 203 requests failed" in result.stderr
    assert "line 202" in result.stderr


def test_batch_request_accepts_logit_bias(run_cli, base_model):
    line = b'{"prompt": "a", "logit_bias": {"77": 100}}'
    assert (
        run_cli("generate", base_model, "--batch", "-", "-n", 2, stdin=line).json()["tokens"]
        == [77] * 2
    )


def test_control_characters_are_stripped_only_on_a_terminal(run_cli, spawn_cli, base_model):
    arguments = ["generate", base_model, "-i", "a\x1b]0;b\x07\x9bc", "--echo", "-n", 0]
    assert run_cli(*arguments).stdout == "a\x1b]0;b\x07\x9bc\n"
    master_fd, slave_fd = pty.openpty()
    assert spawn_cli(*arguments, stdout=slave_fd).wait(120) == 0
    os.close(slave_fd)
    terminal_output = b""
    with open(master_fd, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
        while chunk := terminal.read(4096):
            terminal_output += chunk
    assert terminal_output == b"a]0;bc\r\n"


def test_llama2c_checkpoint_generates_the_reference_story(run_cli, samples):
    checkpoint, tokenizer = samples / "stories260K.bin", samples / "tok512.bin"
    result = run_cli("generate", checkpoint, "-z", tokenizer, "-t", 0, "-n", 16)
    assert result.stdout.startswith("Once upon a time, there was a little girl named Lily.")


def test_smollm_answers_a_factual_question(run_cli, smollm):
    assert (
        "Paris"
        in run_cli("generate", smollm, "-i", "What is the capital of France?", "-t", 0).stdout
    )


def test_choice_options_accept_any_letter_case(run_cli, base_model):
    arguments = ["generate", base_model, "-i", "a", "-n", 2, "-s", 0]
    result = run_cli(*arguments, "--backend", "Threaded", "--split", "ROWS")
    assert (result.exit_code, result.stdout) == (0, run_cli(*arguments).stdout)
