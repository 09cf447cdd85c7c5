"""Soak test: concurrent clients, some of which disconnect or send invalid requests.

    python scripts/soak.py [MODEL] [--requests 2000] [--clients 32]

It starts its own servers. It fails on an unexpected status or log line, on output that differs from
the same request run unbatched and without speculation, on leaked requests, or on memory growth.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import psutil
from serving import ServerProcess, run_llmrun_server

from llmrun.loader import DEFAULT_MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DISCONNECT_RATE, MALFORMED_RATE = 0.2, 0.05
MAX_MEMORY_GROWTH = 0.03  # of the peak memory, from the first half of the run to the second

TOPICS = ["rivers", "bread", "the moon", "chess", "naïve owls 🦉", "tides", "rust", "東京", "bees"]
QUESTIONS = ["Tell me about {}.", "Write a line on {}.", "Say this three times: I like {}."]
# Longer than a block of the KV cache, so that whole blocks are shared.
SYSTEM_PROMPT = " ".join(f"Rule {number}: answer in few words." for number in range(30))
SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
TOOL = {"type": "function", "function": {"name": "rate", "parameters": SCHEMA}}
MALFORMED_BODIES = [
    b'{"prompt": "cut sho', b"\xff\xfe\xfd", b"[]", b'{"prompt": [-1]}', b'{"prompt": [99999999]}',
    b'{"prompt": "a", "temperature": NaN}', b'{"prompt": "\\ud800"}', b'{"prompt": "a", "n": 0}',
    b'{"prompt": ["a", []], "stream": true}',
    b'{"prompt": "a", "response_format": {"type": "json_object", "schema": {"type": 1}}}',
]  # fmt: skip

Json = dict[str, Any]


class Request(NamedTuple):
    path: str
    body: Json


def make_request(rng: random.Random) -> Request:
    question = rng.choice(QUESTIONS).format(rng.choice(TOPICS))
    body = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 16)}
    body |= rng.choice([{"temperature": 0}, {"temperature": 1.3, "top_k": 50}, {"min_p": 0.1}])
    body |= rng.choice([{}, {}, {"n": 2}, {"stop": [".", " the"]}, {"frequency_penalty": 1}])
    if rng.random() < 0.3:
        extra = rng.choice([{}, {"logprobs": 2}, {"logprobs": 1, "echo": True}])
        return Request(COMPLETIONS, body | extra | {"prompt": question})
    system = [{"role": "system", "content": SYSTEM_PROMPT}] * (rng.random() < 0.15)
    extra = rng.choice(
        [
            {}, {}, {"logprobs": True, "top_logprobs": 2},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False,
             "max_tokens": 40},
        ]
    )  # fmt: skip
    messages = [*system, {"role": "user", "content": question}]
    return Request(CHAT, body | extra | {"messages": messages})


def fetch_output(server: ServerProcess, request: Request, **options: Any) -> tuple[int, Any]:
    """Return the status, and the choices' output in a form that is independent of streaming."""
    status, data = server.send_request(request.path, json.dumps(request.body | options).encode())
    lines = [line.removeprefix(b"data: ") for line in data.split(b"\n\n")]
    output: Json = {}
    for chunk in [json.loads(line) for line in lines if line.startswith(b"{")]:
        if "error" in chunk:
            return (500 if status == 200 else status), chunk
        for choice in chunk["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            calls = [call["function"] for call in message.get("tool_calls", [])]
            fields = {**choice, **message, **(choice["logprobs"] or {}), "calls": calls}
            fields["content"] = message.get("content")
            fields["logprob_entries"] = (choice["logprobs"] or {}).get("content")
            for name in ("text", "content", "reasoning_content", "calls", "finish_reason",
                         "logprob_entries", "tokens", "token_logprobs",
                         "top_logprobs"):  # fmt: skip
                if value := fields.get(name):
                    key = f"{choice['index']} {name}"
                    output[key] = output[key] + value if key in output else value
    return status, output


def send_and_disconnect(server: ServerProcess, request: Request, rng: random.Random) -> None:
    """Disconnect during the upload, while queued, during prefill or during decode."""
    stream = rng.random() < 0.5
    body = json.dumps(request.body | {"stream": stream, "max_tokens": 500}).encode()
    sent_bytes = body if rng.random() < 0.9 else body[: len(body) // 2]
    with closing(server.open_connection()) as connection:
        connection.request("POST", request.path, sent_bytes, {"Content-Length": str(len(body))})
        if stream and sent_bytes == body and rng.random() < 0.5:
            connection.getresponse().readline()
        else:
            time.sleep(rng.choice([0, 0.02, 0.5]))


def run_random_request(
    server: ServerProcess, rng: random.Random, cases: list[tuple[Request, Any]]
) -> str:
    """Return the outcome, which starts with FAILED for a failure."""
    (request, expected), draw = rng.choice(cases), rng.random()
    if draw < DISCONNECT_RATE:
        send_and_disconnect(server, request, rng)
        return "disconnected"
    if draw < DISCONNECT_RATE + MALFORMED_RATE:
        status, _ = server.send_request(COMPLETIONS, rng.choice(MALFORMED_BODIES))
        return "malformed and rejected" if status == 400 else f"FAILED: malformed, got {status}"
    status, output = fetch_output(server, request, stream=rng.random() < 0.5)
    if status != 200:
        return f"FAILED: status {status}, {output}"
    return "equal to the unbatched output" if output == expected else f"FAILED: differs, {request}"


def run_soak(
    server: ServerProcess, cases: list[tuple[Request, Any]], request_count: int, client_count: int
) -> bool:
    process, start_time = psutil.Process(server.process.pid), time.monotonic()

    def run_and_sample_memory(seed: int) -> tuple[str, float]:
        outcome = run_random_request(server, random.Random(seed), cases)
        return outcome, process.memory_info().rss / 1e6

    with ThreadPoolExecutor(client_count) as pool:
        results, memory = zip(*pool.map(run_and_sample_memory, range(request_count)))
    outcomes, seconds = Counter(results), time.monotonic() - start_time
    print(f"{request_count} requests from {client_count} clients in {seconds:.0f} s")
    bounds = [request_count * index // 10 for index in range(11)]
    decile_peaks = [max(memory[start:end]) for start, end in pairwise(bounds)]
    print("peak MB in each tenth:", *(f"{peak:.0f}" for peak in decile_peaks))

    time.sleep(1)
    _, health = server.send_request("/health")
    outcomes["FAILED: leaked requests"] = json.loads(health)["replies"]
    outcomes.update(
        f"FAILED: in the log, {line}"
        for line in server.find_unexpected_log_lines()
        if "--kv-memory" not in line  # the startup line about a reduced context
    )
    outcomes["FAILED: memory grew"] = int(
        max(decile_peaks[5:]) > max(decile_peaks[:5]) * (1 + MAX_MEMORY_GROWTH)
    )
    for outcome, count in (+outcomes).most_common():
        print(f"{count:6} {outcome}")
    return not any(outcome.startswith("FAILED") for outcome in +outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=2000, help="at least 10")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--distinct", type=int, default=200, help="requests to draw from")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kv-memory", default="1GB", help="a small one forces eviction")
    options = parser.parse_args()
    arguments = options.model, "--threads", options.threads, "--kv-memory", options.kv_memory

    rng, cases = random.Random(0), []
    with run_llmrun_server(*arguments, "--max-streams", 1) as server:
        for request in (make_request(rng) for _ in range(options.distinct)):
            status, output = fetch_output(server, request, speculate=False)
            if status != 200 or not output:
                sys.exit(f"unbatched, {request} got {status}: {output}")
            cases.append((request, output))
    with run_llmrun_server(*arguments) as server:
        sys.exit(0 if run_soak(server, cases, options.requests, options.clients) else 1)


if __name__ == "__main__":
    main()
