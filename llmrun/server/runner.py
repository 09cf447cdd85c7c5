"""Starts and stops the server.

The engine runs on the main thread, where SIGINT interrupts it within a step, and HTTP on another.
"""

import gc
import logging
import signal
import socket
import sys
import threading

from llmrun.api import Model
from llmrun.core.errors import Error
from llmrun.core.terminal import strip_control_characters
from llmrun.server.access import AccessPolicy, get_listener_url
from llmrun.server.app import create_app
from llmrun.server.async_engine import AsyncEngine
from llmrun.server.errors import logger
from llmrun.server.handlers import RequestHandler
from llmrun.server.http_server import HTTPServer
from llmrun.server.model_registry import ModelRegistry
from llmrun.server.workers import WorkerPool

# The engine and the event loop reacquire the GIL after each kernel launch and system call, and
# each time wait this long for a worker thread that is parsing a large request. The default is 5 ms.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005
_FINAL_FLUSH_SECONDS = 0.5  # for sending the shutdown error to clients


def run_server(
    model: Model, registry: ModelRegistry, listener: socket.socket, policy: AccessPolicy
) -> None:
    """Serve until SIGTERM, which returns, or SIGINT, which raises `KeyboardInterrupt`."""
    engine, workers = AsyncEngine(model), WorkerPool()
    app = create_app(RequestHandler(registry, engine, workers), policy)
    server = HTTPServer(app, listener, engine.abort_requests)

    def run_http_server() -> None:
        try:
            server.run()
        finally:
            engine.stop()

    def request_exit(*_: object) -> None:
        server.should_exit = True

    previous_handler = signal.signal(signal.SIGTERM, request_exit)
    gc.freeze()  # or parsing a large body triggers full collections, which hold the GIL
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    _log_startup(model, listener)
    http_thread = threading.Thread(target=run_http_server, name="http", daemon=True)
    http_thread.start()
    try:
        engine.run()
        if not server.should_exit:
            raise Error("the HTTP server stopped unexpectedly")
    finally:
        engine.abort_requests()
        request_exit()
        http_thread.join(_FINAL_FLUSH_SECONDS)
        signal.signal(signal.SIGTERM, previous_handler)


def _log_startup(model: Model, listener: socket.socket) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logger.setLevel(logging.INFO)
    name = strip_control_characters(model.name)
    logger.info("Serving %s at %s/v1", name, get_listener_url(listener))
    if model.context < model.config.context:
        logger.warning(
            "The context is %d tokens, reduced from %d to fit the KV cache budget; see --kv-memory",
            model.context,
            model.config.context,
        )
