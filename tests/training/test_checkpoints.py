import resource
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainer.errors import TrainerError
from trainer.records.run import Progress
from trainer.runs.checkpoints import Checkpoint, Checkpoints


def checkpoint(step, size=50):
    tensors = {"model/w": np.arange(size, dtype=np.float32) + step, "step": np.array(step)}
    return Checkpoint(Progress(step=step, steps_per_epoch=7), tensors)


def assert_newest(folder, steps):
    found = Checkpoints(str(folder)).newest()
    assert found.progress in [checkpoint(step).progress for step in steps]
    np.testing.assert_equal(found.tensors, checkpoint(found.progress.step).tensors)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([".json", ".index", ".data-00000-of-00001"]), st.floats(0, 0.99), st.booleans()
)
def test_damage_anywhere_never_gives_wrong_values(tmp_path, suffix, where, truncate):
    for step in (1, 2):
        Checkpoints(str(tmp_path)).save(checkpoint(step), keep=2)
    path = tmp_path / f"ckpt-00000002{suffix}"
    content = bytearray(path.read_bytes())
    place = int(where * len(content))
    content[place] ^= 1
    path.write_bytes(content[:place] if truncate else content)
    # A flipped bit may lie in padding, where it harms nothing.
    assert_newest(tmp_path, [1] if truncate else [1, 2])


def test_a_full_disk_leaves_the_earlier_ones_whole(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    checkpoints.save(checkpoint(1), keep=2)
    before = sorted(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(TrainerError, match="Cannot save step 2.*Free space"):
            checkpoints.save(checkpoint(2, size=1 << 21), keep=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(tmp_path.iterdir()) == before
    assert_newest(tmp_path, [1])


def test_refuses_a_value_that_is_not_finite(tmp_path):
    bad = checkpoint(1)
    bad.tensors["model/bn/moving_variance"] = np.array([1, np.inf], np.float32)
    with pytest.raises(TrainerError, match="moving_variance is not finite at step 1"):
        Checkpoints(str(tmp_path)).save(bad, keep=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(tmp_path):
    for step in (10, 20):
        Checkpoints(str(tmp_path)).save(checkpoint(step), keep=2)
    (tmp_path / "ckpt-00000020.index").write_bytes(b"")
    resumed = Checkpoints(str(tmp_path))
    resumed.newest()
    resumed.save(checkpoint(25), keep=2)
    assert resumed.steps() == [10, 25]
