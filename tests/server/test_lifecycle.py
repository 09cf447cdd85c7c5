"""Disconnects, queue limits, logging and shutdown."""

import re
import shutil
import signal
import time
from contextlib import ExitStack, closing

import numpy as np
import openai
import pytest

from llmrun.server.async_engine import MAX_QUEUED_CHOICES
from scripts.serving import run_llmrun_server
from tests.loader.models import edit_tensors
from tests.server.clients import CHAT, COMPLETIONS, MESSAGES, Client

UNBOUNDED_REQUEST = {"prompt": "a", "ignore_eos": True}
LONG_PROMPT = {"prompt": [10 + index % 251 for index in range(250_000)]}  # minutes of attention


def assert_only_aborts_are_logged(server):
    lines = server.find_unexpected_log_lines()
    pattern = r" POST \S+ .*\b50[03]\b| timeout graceful shutdown exceeded"
    assert lines and all(re.search(pattern, line) for line in lines), lines


def assert_becomes_idle(client):
    client.wait_for_choice_count(0, timeout_seconds=1)
    time.sleep(0.2)  # the step that was running
    assert client.measure_cpu_seconds(0.3) < 0.03


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_aborts_the_request(scripted_server, stream):
    """Covers choices in decode, in prefill and in the queue."""
    with ExitStack() as connections:
        for body in (UNBOUNDED_REQUEST, LONG_PROMPT, {**UNBOUNDED_REQUEST, "n": 30}):
            connections.enter_context(
                closing(scripted_server.send_request(COMPLETIONS, {**body, "stream": stream}))
            )
        scripted_server.wait_for_choice_count(32)
        assert scripted_server.measure_cpu_seconds(0.3) > 0.03
    assert_becomes_idle(scripted_server)


def test_long_prefill_sends_keep_alives_and_stays_cached_after_disconnect(scripted_server):
    prompt = LONG_PROMPT["prompt"][::-1]
    with closing(
        scripted_server.send_request(COMPLETIONS, {"prompt": prompt, "stream": True})
    ) as connection:
        assert connection.getresponse().readline() == b": keep-alive\n"
        assert scripted_server.fetch_response("/health").json["replies"] == 1
        assert scripted_server.fetch_response("/v1/models").status == 200
    usage = scripted_server.create_completion(prompt[:300], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 299


def test_disconnect_during_upload_is_not_a_server_error(scripted_server):
    scripted_server.send_request(CHAT, b"{", {"Content-Length": "100"}).close()
    assert scripted_server.create_chat(max_tokens=1).choices
    assert scripted_server.server.find_unexpected_log_lines() == []


def test_full_queue_gets_429(scripted_server):
    with ExitStack() as connections:
        for _ in range(2):
            body = {**UNBOUNDED_REQUEST, "n": MAX_QUEUED_CHOICES // 2}
            connections.enter_context(closing(scripted_server.send_request(COMPLETIONS, body)))
        scripted_server.wait_for_choice_count(MAX_QUEUED_CHOICES)
        with pytest.raises(openai.RateLimitError) as rejection:
            scripted_server.create_chat(n=19, stream=True)
        assert rejection.value.response.headers["retry-after"] == "1"
    assert scripted_server.create_chat(max_tokens=1).choices


def test_log_contains_no_prompt_or_output(scripted_server):
    secret = "swordfish"
    scripted_server.create_chat(
        [{"role": "user", "content": secret}], **scripted_server.force_output("Here you go.")
    )
    scripted_server.fetch_response(f"{CHAT}?q={secret}", {"messages": [{"role": secret}]})
    scripted_server.fetch_response("/%1b[2J")
    scripted_server.fetch_response("/health")
    log = scripted_server.server.read_log()
    assert f"POST {CHAT} 400" in log
    assert not any(text in log for text in (secret, "Here you go.", "\x1b"))


def test_sigterm_finishes_short_requests_and_aborts_the_rest(scripted_model_directory):
    with run_llmrun_server(scripted_model_directory, "--threads", 1, "--max-streams", 1) as server:
        client, unbounded = Client(server, "any"), {"extra_body": {"ignore_eos": True}}
        short = client.create_chat(stream=True, max_tokens=2000, **unbounded)
        waiting = client.send_request(COMPLETIONS, LONG_PROMPT)
        stalled = client.send_request(CHAT, b"{", {"Content-Length": "100"})
        client.wait_for_choice_count(2)
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with closing(waiting), closing(stalled):
            assert waiting.getresponse().status == stalled.getresponse().status == 503
        assert server.process.wait(5) == 0
        assert_only_aborts_are_logged(server)


def test_non_finite_logits_give_500_and_fail_the_health_check(scripted_model_directory, tmp_path):
    directory = shutil.copytree(scripted_model_directory, tmp_path / "damaged")
    norm = "model.norm.weight"  # finite, so that it loads, but the logits overflow
    edit_tensors(directory, lambda tensors: tensors | {norm: np.full_like(tensors[norm], 3e38)})
    with run_llmrun_server(directory, "--threads", 1) as server:
        client = Client(server, "any")
        with pytest.raises(openai.InternalServerError, match="NaN or infinite"):
            client.create_chat()
        with pytest.raises(openai.APIError, match="NaN or infinite"):
            list(client.create_chat(stream=True))
        health = client.fetch_response("/health")
        assert (health.status, health.json["error"]["code"]) == (503, "engine_unavailable")


def test_sigint_ends_streams_with_an_error(scripted_model_directory):
    with run_llmrun_server(scripted_model_directory, "--threads", 2) as server:
        stream = Client(server, "any").create_chat(
            MESSAGES, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match=r"shutting down|interrupted"):
            list(stream)
        assert server.process.wait(5) == 130
        assert_only_aborts_are_logged(server)


def test_context_reduced_by_kv_memory_is_logged(smollm):
    with run_llmrun_server(smollm, "--threads", 1, "--kv-memory", "10MB") as server:
        (card,) = Client(server, "any").openai.models.list()
        (line,) = server.find_unexpected_log_lines()
    assert card.max_model_len == 256
    assert "context is 256 tokens, reduced from 8192" in line and "--kv-memory" in line
