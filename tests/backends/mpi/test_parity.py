import pytest


@pytest.mark.parametrize("rank_count", [1, 2, 3, 5])
def test_both_splits_match_sequential(mpi, rank_count):
    job = mpi.run((rank_count, "-m", "tests.backends.mpi.parity_job"))
    assert job.stderr == ""
    assert (job.returncode, job.stdout) == (0, f"checked on {rank_count} ranks\n")
