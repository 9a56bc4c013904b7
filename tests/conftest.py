import gc
import logging
import os
import sys

import hypothesis
import pytest

from trainer.runtime.process import prepare_process

_PLATFORMS = ("AWS_", "AIP_", "TPU_", "SM_", "SLURM_", "SKYPILOT_")
# No test may reach a cloud, or its metadata server, even by mistake.
for name in [name for name in os.environ if name.startswith(_PLATFORMS)]:
    del os.environ[name]
os.environ.pop("TF_CONFIG", None)
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_BF16"  # With AMX, `auto` would not be float32.
prepare_process()
gc.set_threshold(50_000)  # The command does the same.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # Devices can only be added before TensorFlow starts, and all tests share the process.
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    tf.zeros(1)


def pytest_runtest_logfinish():
    # TensorFlow keeps much of what it traces, and each full collection would walk all of it again.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch, caplog):
    monkeypatch.setenv("RESNET_TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.INFO, "trainer")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """48 training and 37 validation images in three class folders."""
    from tests.support import data

    return data.class_folders(tmp_path_factory.mktemp("folders"))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """The same images in uneven TFRecord shards."""
    from tests.support import data

    return data.classic_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def processes():
    """Starts the command in real processes, and ends those that a test leaves running."""
    from tests.support.processes import Processes

    started = Processes()
    yield started
    started.end_all()


@pytest.fixture
def front(monkeypatch):
    """An empty S3 bucket, which the test's processes reach too."""
    from tests.support import s3

    yield from s3.serve(monkeypatch)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A stand-in for Hugging Face, with an empty cache."""
    from tests.support import hub

    return hub.serve(tmp_path / "hub", monkeypatch)
