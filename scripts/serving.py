"""Runs `llmrun serve` on a free loopback port, for scripts and tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

STARTUP_TIMEOUT_SECONDS = 300  # a first run compiles the kernels
_EXPECTED_LOG_LINE = re.compile(
    r"\S+ \S+ (Serving .+/v1"
    r"|[A-Z]+ \S+ [2-4]\d\d \S+ s(, \d+ tokens in \S+ cached\), \d+ out)?"
    r"(, stream ended with 4\d\d)?)"
)


@dataclass(frozen=True)
class ServerProcess:
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def open_connection(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def send_request(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Return the status and body of the response to a POST or, without `body`, a GET."""
        with closing(self.open_connection()) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def read_log(self) -> str:
        return self.log_path.read_text("utf-8", "replace")

    def find_unexpected_log_lines(self) -> list[str]:
        """Return the lines from startup on, except access log lines without a 5xx status."""
        log = self.read_log()
        lines = log[log.rfind("\n", 0, log.index("Serving ")) + 1 :].splitlines()
        return [line for line in lines if not _EXPECTED_LOG_LINE.fullmatch(line)]


@contextmanager
def run_server(
    command: list[str], environment: dict[str, str], port_pattern: str
) -> Iterator[ServerProcess]:
    """Wait until `port_pattern` captures the port from the log. Kills the process on exit."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("wb") as output:
        log_path, deadline = Path(output.name), time.monotonic() + STARTUP_TIMEOUT_SECONDS
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            while not (
                match := re.search(port_pattern, log := log_path.read_text("utf-8", "replace"))
            ):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log}")
                time.sleep(0.05)
            yield ServerProcess(process, int(match[1]), log_path)
        finally:
            process.kill()
            process.wait()


@contextmanager
def run_llmrun_server(
    *arguments: object, api_key: str = "", python_arguments: Sequence[str] = ("-m", "llmrun")
) -> Iterator[ServerProcess]:
    command = [sys.executable, *python_arguments, "serve", "--port", "0", *map(str, arguments)]
    environment = {**os.environ, "LLMRUN_API_KEY": api_key}
    with run_server(command, environment, r"Serving .* at http://127\.0\.0\.1:(\d+)/v1") as server:
        yield server
