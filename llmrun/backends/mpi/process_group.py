"""The ranks as one group: rank 0 broadcasts commands, and every rank executes them."""

import atexit
import signal
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from llmrun.backends.mpi import consistency, world
from llmrun.backends.mpi.heartbeat import Heartbeat
from llmrun.backends.mpi.shard import Shard
from llmrun.compiler.targets import choose_target
from llmrun.core.backend_config import BackendConfig
from llmrun.core.errors import Error
from llmrun.core.interrupts import defer_interrupts
from llmrun.core.progress import Progress, ignore_progress
from llmrun.graph.graph import Graph
from llmrun.graph.passes import optimize
from llmrun.runtime import machine
from llmrun.runtime.backend import CLOSED_MESSAGE

# Options in which machines may differ. Where rank 0 uses its value of one, a rank uses its own.
_MODEL_OPTIONS, _TUNING_OPTIONS = ("model", "draft"), ("threads", "isa")
_SHUTDOWN_TIMEOUT_SECONDS = 5
_OPEN, _CLOSE, _EXIT = "open", "close", "exit"


class Command(NamedTuple):
    method: str  # _OPEN, _EXIT, or a method of `Shard`
    shard_id: int = 0
    arguments: tuple[Any, ...] = ()


class ProcessGroup:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.shards: dict[int, Shard] = {}
        self._shard_ids, self._lock = count(), threading.RLock()
        self._options, self._heartbeat = options, Heartbeat()
        if world.RANK == 0:
            atexit.register(self._broadcast_exit)
            with world.abort_on_failure():
                self._exchange_options()
            return
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 decides what it means
        signal.signal(signal.SIGTERM, _abort_after_timeout)
        with world.abort_on_failure():
            with suppress(world.CollectiveError):
                self._exchange_options()
            self._run_command_loop()
        raise SystemExit(0)

    def open_shard(self, graph: Graph, config: BackendConfig, progress: Progress) -> int:
        """Load a model on all ranks, and return its shard id."""
        if config.shares and (share_count := len(config.shares)) != world.SIZE:
            raise Error(f"shares needs a number for each rank: {world.SIZE}, not {share_count}")
        if graph.origin is None:
            raise Error("other ranks cannot open this model, since it has no origin")
        with self._lock, world.abort_on_failure():
            command = world.broadcast(Command(_OPEN, next(self._shard_ids), (graph.origin, config)))
            self._open_local_shard(command.shard_id, command.arguments[0], config, graph, progress)
        return int(command.shard_id)

    def call_shards(self, method: str, shard_id: int, *arguments: Any) -> Any:
        """Have every rank call a method of its shard, and return rank 0's result."""
        with self._lock, defer_interrupts(), world.abort_on_failure():
            if shard_id not in self.shards:
                raise world.CollectiveError(CLOSED_MESSAGE)
            return self._execute_command(world.broadcast(Command(method, shard_id, arguments)))

    def _exchange_options(self) -> None:
        local_names = (*_MODEL_OPTIONS, *_TUNING_OPTIONS)
        shared = {name: value for name, value in self._options.items() if name not in local_names}
        shared |= {name: "set" for name in _MODEL_OPTIONS if self._options.get(name)}
        consistency.check_consistency(consistency.describe_software())
        consistency.check_consistency({f"the option {name}": v for name, v in shared.items()})
        self._root_options = world.broadcast(self._options)

        cpus = machine.get_allowed_cpus()
        affinities = world.all_gather_object((world.HOST, cpus))
        overlap_count = sum(host == world.HOST and bool(mask & cpus) for host, mask in affinities)
        self._default_thread_count = max(1, machine.get_default_thread_count()[0] // overlap_count)

    def _run_command_loop(self) -> None:
        while (command := world.broadcast()).method != _EXIT:
            with suppress(world.CollectiveError):
                self._execute_command(command)
        self._shut_down()

    def _execute_command(self, command: Command) -> Any:
        method, shard_id, arguments = command
        if method == _OPEN:
            return self._open_local_shard(shard_id, *arguments)
        shard = self.shards.pop(shard_id) if method == _CLOSE else self.shards[shard_id]
        return getattr(shard, method)(*arguments)

    def _open_local_shard(
        self, shard_id: int, origin: "partial[Graph]", config: BackendConfig,
        root_graph: Graph | None = None, progress: Progress = ignore_progress,
    ) -> None:  # fmt: skip
        tuning = {
            name: self._get_local_option(getattr(config, name), name) for name in _TUNING_OPTIONS
        }
        if model_name := origin.keywords.get("name"):
            model_name = self._get_local_option(model_name, *_MODEL_OPTIONS)
            origin = partial(origin, name=model_name)

        def open_locally() -> tuple[BackendConfig, Graph, dict[str, Any]]:
            local_config, graph = replace(config, **tuning), optimize(root_graph or origin())
            choose_target(local_config.isa)
            return local_config, graph, consistency.describe_graph(graph)

        config, graph, description = world.run_on_all_or_none(open_locally)
        consistency.check_consistency(description, source=model_name)
        config = replace(config, threads=config.threads or self._default_thread_count)
        self.shards[shard_id] = Shard(graph, config, progress)

    def _get_local_option(self, value: Any, *names: str) -> Any:
        """If rank 0 has `value` from one of the options `names`, return this rank's value of it."""
        matches = (n for n in names if n in self._options and self._root_options[n] == value)
        return next((self._options[name] for name in matches), value)

    def _broadcast_exit(self) -> None:
        with self._lock, defer_interrupts():
            world.broadcast(Command(_EXIT))
            self._shut_down()

    def _shut_down(self) -> None:
        while self.shards:
            self.shards.popitem()[1].close()
        self._heartbeat.stop()


def _abort_after_timeout(*_: object) -> None:
    """A launcher signals all ranks at once, and a server on rank 0 needs them to shut down."""
    timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, world.abort, ["terminated"])
    timer.daemon = True
    timer.start()
