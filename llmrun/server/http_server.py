"""uvicorn, with a limit on open connections and a grace period at shutdown."""

import asyncio
import math
import resource
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp

from llmrun.server.errors import logger

SHUTDOWN_GRACE_SECONDS = 5  # container runtimes commonly allow 10 after SIGTERM
_KEEP_ALIVE_TIMEOUT_SECONDS = 75  # longer than clients' own, so that they close first
_RESERVED_DESCRIPTORS = 32  # for lazy imports and the template renderer's pipes
_ACCEPT_RETRY_SECONDS = 0.05
_IDLE_TIMEOUT_AT_LIMIT_SECONDS = 2
_WARNING_INTERVAL_SECONDS = 60


class HTTPServer(uvicorn.Server):
    """It accepts connections itself, because asyncio accepts until no file descriptor is left.

    That fails the requests in progress when they open a file, and logs thousands of tracebacks a
    second. Here, connections beyond the limit wait in the listen backlog.
    """

    def __init__(
        self, app: ASGIApp, listener: socket.socket, abort_requests: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS + 1,
        )
        super().__init__(config)
        self._listener, self._abort_requests = listener, abort_requests
        self._next_warning_time = self._next_idle_check_time = 0.0
        self._idle_connections: set[tuple[Any, Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._accept_task = asyncio.create_task(self._accept_connections())

    async def on_tick(self, counter: int) -> bool:
        """Return whether to exit."""
        return await super().on_tick(counter) or self._accept_task.done()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accept_task.cancel()
        await asyncio.wait([self._accept_task])
        asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_SECONDS, self._abort_requests)
        await super().shutdown([self._listener])

    async def _accept_connections(self) -> None:
        loop, max_connections = asyncio.get_running_loop(), _get_max_connections()
        protocol_class: Any = self.config.http_protocol_class
        create_protocol = partial(
            protocol_class, config=self.config, server_state=self.server_state, app_state={}
        )
        setup_tasks: set[asyncio.Task[Any]] = set()
        while True:
            if len(self.server_state.connections) + len(setup_tasks) >= max_connections:
                await self._pause_accepting(f"the limit of {max_connections} is reached")
                continue
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except ConnectionError:
                pass  # the client has already disconnected
            except OSError as error:
                await self._pause_accepting(str(error.strerror))
            else:
                # Not awaited, so that a busy loop still empties the backlog in one iteration.
                task = loop.create_task(loop.connect_accepted_socket(create_protocol, connection))
                setup_tasks.add(task)
                task.add_done_callback(setup_tasks.discard)

    async def _pause_accepting(self, cause: str) -> None:
        now = time.monotonic()
        if now >= self._next_warning_time:
            logger.warning("New connections are waiting: %s; see `ulimit -n`", cause)
        self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
        for connection in self.server_state.connections:
            connection.retire(within=0)  # its next response has `Connection: close`
        if now >= self._next_idle_check_time:
            self._next_idle_check_time = now + _IDLE_TIMEOUT_AT_LIMIT_SECONDS
            self._close_idle_connections()
        await asyncio.sleep(_ACCEPT_RETRY_SECONDS)

    def _close_idle_connections(self) -> None:
        """Close the connections that have had no request in progress since the last call."""
        connections: set[Any] = self.server_state.connections
        idle_connections = {
            (connection, connection.cycle)  # uvicorn's state of the latest request
            for connection in connections
            if connection.cycle is None or connection.cycle.response_complete
        }
        for connection, _ in idle_connections & self._idle_connections:
            connection.shutdown()
        self._idle_connections = idle_connections


def _get_max_connections() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return max(limit - psutil.Process().num_fds() - _RESERVED_DESCRIPTORS, 1)
