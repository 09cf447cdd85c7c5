import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[3]


class Launcher:
    """Starts real mpiexec jobs, and kills their remaining processes when the test ends."""

    def __init__(self, mpiexec):
        self._mpiexec, self._jobs = mpiexec, []

    def start(self, *programs, **environment):
        """Each program is (rank count, Python's arguments...)."""
        command = [self._mpiexec]
        for rank_count, *arguments in programs:
            command += ["-n", str(rank_count), sys.executable, *map(str, arguments), ":"]
        open_mpi_options = {  # Open MPI requires these, and MPICH ignores them
            "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }  # fmt: skip
        timeout = {"LLMRUN_MPI_TIMEOUT": "60"}  # other tests may be loading the CPU
        job = subprocess.Popen(
            command[:-1], cwd=ROOT, env=os.environ | open_mpi_options | timeout | environment,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            encoding="utf-8", errors="replace",
        )  # fmt: skip
        self._jobs.append(job)
        return job

    def run(self, *programs, stdin="", **environment):
        job = self.start(*programs, **environment)
        stdout, stderr = job.communicate(stdin, timeout=300)
        return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)

    @staticmethod
    def list_rank_processes(job):
        """Return the job's Python processes, in rank order."""
        ranks = {}
        for process in psutil.Process(job.pid).children(recursive=True):
            environment = process.environ()
            if process.cmdline()[0] == sys.executable:
                rank = int(environment.get("PMI_RANK") or environment["OMPI_COMM_WORLD_RANK"])
                ranks.setdefault(rank, process)  # a parent precedes its children
        return [ranks[rank] for rank in range(len(ranks))]

    def close(self):
        for job in self._jobs:
            if job.poll() is None:
                for process in psutil.Process(job.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                job.kill()
            with suppress(OSError), job:
                pass


@pytest.fixture
def mpi():
    pytest.importorskip("mpi4py", reason="the mpi extra is not installed")
    venv_mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not (mpiexec := venv_mpiexec or shutil.which("mpiexec")):
        pytest.skip("mpiexec is not installed")
    launcher = Launcher(mpiexec)
    yield launcher
    launcher.close()
