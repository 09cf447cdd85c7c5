"""Executors: which thread runs each work item of a stage, and how threads wait for each other."""

from llmrun.backends.cpu.executor.base import Executor, Program
from llmrun.backends.cpu.executor.pool import WorkStealingExecutor
from llmrun.backends.cpu.executor.serial import SequentialExecutor, ShuffledExecutor

_EXECUTORS = {
    "sequential": SequentialExecutor,
    "batched": ShuffledExecutor,
    "threaded": WorkStealingExecutor,
}


def create_executor(backend_name: str, program: Program) -> Executor:
    executor: Executor = _EXECUTORS[backend_name](program)
    return executor
