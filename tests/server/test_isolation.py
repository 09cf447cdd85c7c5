"""One request's size or failure does not fail or delay another."""

from contextlib import ExitStack, closing, contextmanager

import openai
import pytest

from scripts.serving import run_llmrun_server
from tests.server.clients import COMPLETIONS, Client, wait_until
from tests.server.fault_injection import SECRET

LARGE_REQUEST = {"prompt": "a b " * 300_000, "n": 16}


@pytest.fixture(scope="module")
def flag_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("flags")


@pytest.fixture(scope="module")
def client(scripted_model_directory, flag_directory):
    python_arguments = ["-m", "tests.server.fault_injection", str(flag_directory)]
    arguments = [scripted_model_directory, "--threads", 1, "--context", 8192]
    with run_llmrun_server(*arguments, python_arguments=python_arguments) as server:
        yield Client(server, "any")


@pytest.fixture
def enable_fault(flag_directory):
    @contextmanager
    def create_flag(name):
        path = flag_directory / name
        path.touch()
        try:
            yield path
        finally:
            path.unlink()

    return create_flag


@pytest.fixture
def get_new_log_lines(client):
    """Returns the unexpected log lines since the start of the test."""
    start = len(client.server.find_unexpected_log_lines())
    return lambda: client.server.find_unexpected_log_lines()[start:]


def test_large_prompts_hold_neither_the_threads_nor_the_queue_slots_of_a_short_one(
    client, enable_fault
):
    with ExitStack() as stack:
        with enable_fault("large_prompts") as flag_path:
            connections = [
                stack.enter_context(closing(client.send_request(COMPLETIONS, LARGE_REQUEST)))
                for _ in range(32)
            ]
            wait_until(flag_path.read_text)
            assert client.create_chat(max_tokens=3, timeout=30).choices
            assert client.create_completion("a b " * 2000, max_tokens=0, timeout=30).choices
            assert client.fetch_response("/health").json["replies"] == LARGE_REQUEST["n"]
            assert flag_path.read_text() == "."  # they are tokenized one at a time
        assert [connection.getresponse().status for connection in connections] == [400] * 32


def test_disconnect_cancels_a_request_that_waits_for_a_worker(client, enable_fault):
    with enable_fault("large_prompts") as flag_path:
        with closing(client.send_request(COMPLETIONS, LARGE_REQUEST)):
            wait_until(flag_path.read_text)
            client.send_request("/tokenize", {"prompt": LARGE_REQUEST["prompt"]}).close()
            wait_until(lambda: "POST /tokenize 499" in client.server.read_log())
        client.wait_for_choice_count(0)
    assert client.fetch_response(COMPLETIONS, LARGE_REQUEST).status == 400  # the worker is free


@pytest.mark.parametrize(("prompt_count", "n"), [(1, 128), (32, 4)])
def test_schema_and_logit_bias_are_compiled_once_for_128_choices(
    client, enable_fault, prompt_count, n
):
    body = {"prompt": ["a"] * prompt_count, "n": n, "max_tokens": 1, "logit_bias": {"9": 1}}
    body["response_format"] = {"type": "json_object", "schema": {"const": n}}
    with enable_fault("grammar") as grammar_calls, enable_fault("logit_bias") as bias_calls:
        assert len(client.fetch_response(COMPLETIONS, body).json["choices"]) == 128
        assert grammar_calls.read_text() == bias_calls.read_text() == "."


@pytest.mark.parametrize(
    ("method_name", "expected_line"), [("format_response", " 500 "), ("format_events", "with 500")]
)
def test_handler_exception_is_reported_and_fails_the_log_check(
    client, enable_fault, get_new_log_lines, method_name, expected_line
):
    send_chat = client.stream_chat if method_name == "format_events" else client.create_chat
    with enable_fault(method_name), pytest.raises(openai.APIError, match="ZeroDivisionError"):
        send_chat(max_tokens=3)
    assert client.fetch_response("/health").status == 200
    wait_until(lambda: any(expected_line in line for line in get_new_log_lines()))
    assert "ZeroDivisionError" in get_new_log_lines()
    assert SECRET not in client.server.read_log()


def test_health_follows_engine_failure_and_recovery(client, enable_fault):
    with enable_fault("advance"):
        with pytest.raises(openai.InternalServerError):
            client.create_chat(max_tokens=3)
        assert [client.fetch_response("/health").status for _ in range(2)] == [503, 503]
    assert client.fetch_response("/health").json == {"status": "ok", "replies": 0}
    assert client.create_chat(max_tokens=3).choices


def test_forward_pass_exception_fails_only_the_requests_in_its_batch(client, enable_fault):
    unbounded_request = {"prompt": "a", "n": 18, "ignore_eos": True, "stream": True}
    with closing(client.send_request(COMPLETIONS, unbounded_request)) as running:
        events = running.getresponse()
        events.readline()  # it now has all 18 streams
        with closing(client.send_request(COMPLETIONS, {"prompt": "b", "max_tokens": 1})) as queued:
            client.wait_for_choice_count(19)
            with enable_fault("batch"):
                assert b"ZeroDivisionError" in events.read()
            assert queued.getresponse().status == 200
    assert client.fetch_response("/health").status == 200


def test_scheduler_exception_spares_a_request_that_is_not_yet_submitted(client, enable_fault):
    with ExitStack() as stack:
        with enable_fault("large_prompts") as flag_path:
            connection = stack.enter_context(
                closing(client.send_request(COMPLETIONS, LARGE_REQUEST))
            )
            wait_until(flag_path.read_text)
            with enable_fault("advance"), pytest.raises(openai.InternalServerError):
                client.create_chat(max_tokens=3)
        assert connection.getresponse().status == 400  # its own error: it exceeds the context


def test_connections_beyond_the_descriptor_limit_wait_and_log_one_line(client, get_new_log_lines):
    body = {"prompt": "a", "max_tokens": 1}
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(closing(client.server.open_connection())).connect()
        assert client.fetch_response(COMPLETIONS, body).status == 200  # idle ones are closed for it
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(client.send_request(COMPLETIONS, body))) for _ in range(300)
        ]
        assert [connection.getresponse().status for connection in connections] == [200] * 300
    (line,) = get_new_log_lines()
    assert "ulimit -n" in line
