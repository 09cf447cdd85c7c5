import threading
from dataclasses import replace

import pytest

from llmrun import Error
from llmrun.backends.cpu.executor import pool
from llmrun.loader import create_random_checkpoint
from llmrun.runtime import machine
from tests import tiny

V2, V1 = "0::/pod/job", "5:memory:/pod\n4:cpu,cpuacct:/pod"


@pytest.fixture
def mock_machine(tmp_path, monkeypatch):
    """Return a function that mocks a machine with 8 cores and 16 CPUs."""

    def write_files(files, cpus=range(16)):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = files | {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(machine, "ROOT", tmp_path)
        monkeypatch.setattr(machine, "get_allowed_cpus", lambda: set(cpus))

    return write_files


def get_cgroup_files(membership, files):
    return {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}


@pytest.mark.parametrize(
    ("files", "cpus", "thread_count", "reason"),
    [
        ({}, range(16), 8, "physical"),
        ({}, [0, 1, 2], 3, "affinity"),
        ({}, [0, 1, 8, 9], 2, "physical"),
        (get_cgroup_files(V2, {"pod/job/cpu.max": "max 100000"}), range(16), 8, "physical"),
        (get_cgroup_files(V2, {"pod/job/cpu.max": "290000 100000"}), range(16), 2, "quota"),
        (get_cgroup_files(V2, {"pod/cpu.max": "50000 100000"}), range(16), 1, "quota"),
        (
            get_cgroup_files(V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}),
            [0],
            1,
            "mask",
        ),
        (
            get_cgroup_files(V1, {"cpu/cpu.cfs_quota_us": "6", "cpu/cpu.cfs_period_us": "2"}),
            range(8),
            3,
            "q",
        ),
    ],
)
def test_default_thread_count(mock_machine, files, cpus, thread_count, reason):
    mock_machine(files, cpus)
    assert machine.get_default_thread_count()[0] == thread_count
    assert reason in machine.get_default_thread_count()[1]


@pytest.mark.parametrize(
    "files",
    [
        get_cgroup_files(
            V2, {"pod/memory.max": "50000", "pod/memory.stat": "anon 10000\nfile 30000"}
        ),
        get_cgroup_files(V2, {"pod/memory.max": "90000", "pod/job/memory.high": "40000"}),
        get_cgroup_files(
            V1, {"memory/memory.limit_in_bytes": "41000", "memory/memory.stat": "total_rss 1000"}
        ),
    ],
)
def test_cgroup_limit_bounds_the_weights(mock_machine, files):
    mock_machine(files)
    assert machine.get_available_memory() == 40000
    with pytest.raises(Error, match=r"weights need \d+\.\d kB .* has only 40\.0 kB"):
        tiny.create_backend(create_random_checkpoint(tiny.create_config()))


def test_workers_are_pinned_to_numa_nodes_and_first_touch_their_weights(mock_machine, monkeypatch):
    nodes = [frozenset([0, 1, 2, 3, 8, 9, 10, 11]), frozenset([4, 5, 6, 7, 12, 13, 14, 15])]
    cpu_lists = {"node0/cpulist": "0-3,8-11", "node1/cpulist": "4-7,12-15", "node2/cpulist": ""}
    mock_machine({f"sys/devices/system/node/{name}": text for name, text in cpu_lists.items()})
    affinities, reader_cpus = {}, {}
    monkeypatch.setattr(
        machine, "set_cpu_affinity", lambda cpus: affinities.update({thread(): cpus})
    )
    thread = threading.current_thread

    checkpoint = create_random_checkpoint(tiny.create_config(vocab_size=256))

    def read(start, stop):
        reader_cpus.update(dict.fromkeys(range(start, stop), affinities[thread()]))
        return checkpoint.lm_head.read(start, stop)

    monkeypatch.setattr(pool, "THREAD_POOL", pool.ThreadPool())
    traced = checkpoint.replace_weights({"lm_head": replace(checkpoint.lm_head, read=read)})
    with (
        tiny.create_backend(traced, "threaded", 4) as backend,
        tiny.create_backend(checkpoint) as sequential,
    ):
        assert (
            tiny.compute_logits(backend, [1, 2]) == tiny.compute_logits(sequential, [1, 2])
        ).all()
    assert [reader_cpus[row] for row in range(256)] == [nodes[0]] * 128 + [nodes[1]] * 128
    worker_cpus = [cpus for worker, cpus in affinities.items() if worker.name == "llmrun"]
    assert sorted(worker_cpus, key=min) == [nodes[0], nodes[1], nodes[1]]
    assert affinities[thread()] == set(range(16))
