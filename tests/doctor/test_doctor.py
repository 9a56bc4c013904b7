import re
import shutil

import pytest
import tensorflow as tf

from tests.support import runs
from tests.support.processes import flags, free_addresses, tf_config
from trainer.config import Config, Input, Runtime
from trainer.doctor import examination, probe
from trainer.errors import UsageError
from trainer.monitor import Monitor
from trainer.runtime import health, machine
from trainer.runtime.cluster import Cluster
from trainer.runtime.peers import Peers


def statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def detail(result, name):
    return next(check["detail"] for check in result["checks"] if check["name"] == name)


def test_a_healthy_machine(folders, tmp_path, processes):
    settings = {
        "Runtime.num_devices": 3,
        "Runtime.precision": "mixed_bfloat16",
        "Recipe.batch_size": 30_000,
        "Input.num_classes": 100_000,
        "Run.keep_checkpoints": 8,
    }
    job = processes.command("doctor", "--json", *flags(runs.bindings(folders, tmp_path, settings)))
    found = statuses(job.result())
    assert set(found.values()) == {"ok"}
    assert found.keys() >= {"forward and backward", "all-reduce", "data", "output", "free space"}
    # The user's network has 500,116 weights, and ten checkpoints hold each with its momentum.
    assert detail(job.result(), "gradients").startswith("2.0 MB take")
    assert "checkpoints need 0.04 GB" in detail(job.result(), "free space")


def test_every_failure_is_listed_with_its_remedy(tmp_path, processes):
    job = processes.command(
        *("doctor", "--json", "--data_dir", tmp_path, "--model_dir", "/dev/null/run"),
        env={"RESNET_TRAINER_ACCELERATOR": "gpu", "TF_CONFIG": "{"},
    )
    checks = (check for check in job.result(2)["checks"] if check["status"] == "failed")
    failed = {c["name"]: f"{c['detail']} {c['remedy']}".partition(". ")[2].strip() for c in checks}
    assert failed.keys() == {"devices", "peers", "data", "output"}
    assert all(failed.values()) and "--gpus all" in failed["devices"]


@pytest.mark.slow
def test_peers(processes):
    addresses = free_addresses(2)
    both = [processes.command("doctor", "--json", env=tf_config(addresses, i)) for i in (0, 1)]
    for job in both:
        assert statuses(job.result())["all-reduce"] == statuses(job.result())["peers"] == "ok"
    [timed] = {detail(job.result(), "gradients") for job in both}
    assert re.match(r"102\.2 MB take \S+ ms by gRPC over TCP, which is \S+% of a step", timed)
    alone = processes.command("doctor", "--json", env=tf_config(addresses, 0))
    assert addresses[1] in alone.result(2)["problems"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "batch", "problem", "remedy"),
    [
        ("tiny", 9, "does not divide among 2 replicas", "Use a multiple of 2"),
        ("greedy", 8, "Out of memory with 4 images", "Runtime.accumulation_steps = 2"),
        ("slow_to_start", 8, "did not finish in 42 s", "Try `benchmark`"),
    ],
)
def test_a_step_that_cannot_be_timed(monkeypatch, network, batch, problem, remedy):
    monkeypatch.setattr(examination, "SECONDS_FOR_TIMING", 2)
    settings = {"Runtime.num_devices": 2, "Recipe.batch_size": batch}
    checks = examination.examine(runs.config(None, None, settings, network), Monitor())
    [failed] = [check for check in checks if check.status == "failed"]
    assert failed.name == "gradients" and problem in failed.detail
    assert remedy in f"{failed.detail} {failed.remedy}"


@pytest.mark.parametrize(
    ("packages", "capability", "driver", "remedy"),
    [
        ({"nvidia-cudnn-cu12": "9.3.0.75"}, (7, 0), "580.1", None),
        ({"nvidia-cudnn-cu12": "9.11.0.98"}, (7, 0), "580.1", "nvidia-cudnn-cu12==9.3.0.75"),
        ({"nvidia-cudnn-cu12": "9.11.0.98"}, (8, 6), "580.1", None),
        ({}, (10, 0), "580.1", "compute capability 10.0. TensorFlow 2.20 drives only"),
        ({}, (12, 0), "580.1", "not the B200 or the RTX 50 series"),
        ({}, (5, 2), "580.1", "drives only 6.0 to 9.0"),
        ({"nvidia-cuda-nvcc-cu12": "12.5.82"}, (9, 0), "580.1", "nvcc-cu12==12.9.86"),
        ({"nvidia-cuda-nvcc-cu12": "12.5.82"}, (8, 0), "580.1", None),
        ({"nvidia-cuda-nvcc-cu12": "12.9.86"}, (9, 0), "580.1", None),
        ({}, (7, 0), "470.82.01", "525.60.13"),
        ({"tensorflow": "2.20.0", "tensorflow-tpu": "2.20.0"}, None, None, "overwrite each other"),
        ({"tensorflow-tpu": "2.20.0", "libtpu": "0.0.55"}, None, None, "libtpu==0.0.14"),
        ({"tensorflow-tpu": "2.20.0", "libtpu": "0.0.14"}, None, None, None),
    ],
)
def test_libraries_that_do_not_fit(monkeypatch, tmp_path, packages, capability, driver, remedy):
    monkeypatch.setattr(machine, "installed", packages.get)
    monkeypatch.setattr(machine, "gpu_capabilities", lambda: [capability])
    monkeypatch.setattr(machine, "gpu_driver", lambda: driver)
    # `train` makes these checks before it looks at the data.
    with pytest.raises(UsageError, match=remedy or "is empty"):
        runs.train(tmp_path, tmp_path / "run")


def test_a_small_host_is_a_warning_and_a_full_disk_is_not(monkeypatch, folders, tmp_path, caplog):
    usage = shutil.disk_usage(tmp_path)._replace(total=64 * 2**20, free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(machine, "cpu_count", lambda: 16)
    health.enforce(health.host(gpus=4))
    assert "16 vCPUs for 4 GPUs" in caplog.text and "--shm-size=1g" in caplog.text
    with pytest.raises(UsageError, match="Free some space"):
        runs.train(folders, tmp_path)


def test_data_without_a_validation_split_is_not_ready(folders, tmp_path):
    shutil.copytree(folders / "train", tmp_path / "train")
    with pytest.raises(UsageError, match="no validation split"):
        examination._check_data(Input(data_dir=str(tmp_path)), Runtime())
    held_out = Input(data_dir=str(tmp_path), holdout_fraction=0.1)
    assert "readable" in examination._check_data(held_out, Runtime())


@pytest.mark.parametrize(("error", "status"), [(1.002, "ok"), (1.05, "failed")])
def test_a_convolution_may_round_but_not_err(monkeypatch, error, status):
    convolve = tf.nn.conv2d
    monkeypatch.setattr(tf.nn, "conv2d", lambda *arguments: convolve(*arguments) * error)
    found = {check.name: check.status for check in probe._checks(Config(), Peers(Cluster()))}
    assert found["forward and backward"] == status


def test_each_gpu_gets_time_of_its_own(monkeypatch):
    monkeypatch.setattr(machine, "gpu_ids", lambda: list("01234567"))
    assert probe.seconds_allowed(Config()) == 200
