import sys
import time
import uuid

import pytest

from trainer import storage
from trainer.errors import TrainerError, UsageError
from trainer.storage import lock


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2.0)
    return f"ram://{uuid.uuid4().hex}"


def test_a_killed_job_blocks_nobody(tmp_path, processes):
    script = (
        "import sys, time; from trainer.storage.lock import lock_for; "
        "lock_for(sys.argv[1]).acquire(); print('held', file=sys.stderr); time.sleep(600)"
    )
    holder = processes.program(sys.executable, "-c", script, tmp_path).until_logged("held")
    with pytest.raises(UsageError, match=f"process {holder.popen.pid}"):
        lock.lock_for(str(tmp_path)).acquire()
    holder.popen.kill()
    holder.popen.wait()
    mine = lock.lock_for(str(tmp_path))
    mine.acquire()
    assert lock.holder(str(tmp_path))["token"] == mine.token


def test_a_renewed_lease_keeps_others_out_until_released(bucket):
    first = lock.lock_for(bucket)
    first.acquire()
    with pytest.raises(UsageError, match="Another job"):
        lock.lock_for(bucket).acquire()
    first.release()
    assert lock.holder(bucket) == {}


def test_a_dead_jobs_lease_expires_even_if_its_clock_was_ahead(bucket):
    storage.store_for(bucket).write(f"{bucket}/.lock", b'{"token": "x", "expires": 1e12}')
    mine = lock.lock_for(bucket)
    mine.acquire()
    assert lock.holder(bucket)["token"] == mine.token
    mine.release()


def test_a_job_that_lost_its_lease_stops(bucket):
    mine = lock.lock_for(bucket)
    mine.acquire()
    with pytest.raises(TrainerError, match="took over"):
        for _ in range(300):
            storage.store_for(bucket).write(f"{bucket}/.lock", b'{"token": "usurper"}')
            time.sleep(0.1)
            mine.check()
    mine.release()
    assert lock.holder(bucket)["token"] == "usurper"
