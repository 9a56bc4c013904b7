"""What can be shown of the TPU path without a TPU."""

import collections
import os
import re
import sys
import types
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.support import runs
from tests.support.rig import Rig
from trainer.config import Runtime
from trainer.errors import UsageError
from trainer.runtime import process
from trainer.runtime.cluster import Cluster
from trainer.runtime.devices import Devices


@pytest.fixture
def tpu(monkeypatch):
    """Stands in for every TensorFlow call that touches a TPU, and records their order."""
    calls = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * (kind == "TPU"))
    monkeypatch.setattr(
        tf.config, "list_logical_devices", lambda _: range(8 * calls.initialize.called)
    )
    return calls


@pytest.mark.parametrize("name", [None, "local"])
def test_set_up_on_a_tpu_vm(tpu, monkeypatch, name):
    if name:
        monkeypatch.setenv("TPU_NAME", name)
    devices = Devices(Runtime(), Cluster())
    assert devices.strategy is tpu.strategy.return_value
    resolver = tpu.resolve.return_value
    call = mock.call
    assert tpu.mock_calls == [
        call.resolve("local"),
        call.initialize(resolver),
        call.strategy(resolver),
    ]
    assert (devices.choices.replicas, devices.choices.precision) == (8, "mixed_bfloat16")


def test_set_up_on_a_pod(tpu):
    assert Devices(Runtime(tpu="pod", tpu_zone="z", tpu_project="p"), Cluster()).strategy
    resolver = tpu.resolve.return_value
    assert tpu.mock_calls[:4] == [
        mock.call.resolve("pod", zone="z", project="p"),
        mock.call.connect(resolver),
        mock.call.initialize(resolver),
        mock.call.strategy(resolver),
    ]


def test_environment_before_import(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(process, "has_libtpu", lambda: True)
    monkeypatch.setitem(
        sys.modules, "libtpu", types.SimpleNamespace(get_library_path=lambda: "/so")
    )
    process.prepare_process()
    assert os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/so"
    assert os.environ["NEXT_PLUGGABLE_DEVICE_USE_C_API"] == "true"
    assert "TPU_LOAD_LIBRARY" not in os.environ
    with pytest.raises(UsageError, match="TPU_NAME instead"):
        process.prepare_process("pod")
    monkeypatch.delitem(sys.modules, "tensorflow")
    process.prepare_process("pod")
    assert os.environ["TPU_LOAD_LIBRARY"] == "0"
    assert "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" not in os.environ


def test_the_whole_resnet50_step_is_one_static_xla_program_in_bfloat16():
    rig = Rig({"Runtime.precision": "mixed_bfloat16", "Input.image_size": 32}, network=None)

    @tf.function(jit_compile=True)
    def whole_step(batch):
        rig.step._finish(rig.step.forward_backward(batch), None)

    batch = tf.nest.map_structure(tf.constant, rig.batch())
    program = whole_step.experimental_get_compiler_ir(batch)("hlo")
    convolutions = re.findall(r"= (\w+)\[[^\n]* convolution\(", program)
    # Each of the 53 has a forward pass and two gradients.
    assert convolutions == ["bf16"] * 53 * 3
    assert not re.search(r"<=\d|set-dimension-size|custom-call|outfeed| send\(", program)
    whole_step(batch)
    assert rig.state.read()["step"] == 1
    assert rig.state.read()["model/fc/bias"].any()


def test_a_pod_needs_its_data_in_a_bucket(monkeypatch, folders, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(Devices, "__init__", lambda *_: pytest.fail("too late"))
    with pytest.raises(UsageError, match="Copy the data to gs://"):
        runs.train(folders, tmp_path, {"Runtime.tpu": "grpc://127.0.0.1:1"})


def test_the_loop_traces_under_the_real_tpu_strategy():
    """With CPUs for cores. The graph can be built and read, but not run."""
    host = "/job:localhost/replica:0/task:0/device:"
    resolver = mock.MagicMock()
    resolver.get_tpu_system_metadata.return_value = types.SimpleNamespace(
        num_cores=2,
        num_hosts=1,
        num_of_cores_per_host=2,
        devices=[types.SimpleNamespace(name=f"{host}TPU:{core}") for core in (0, 1)],
    )
    strategy, cores = tf.distribute.TPUStrategy(resolver), [f"{host}CPU:0", f"{host}CPU:1"]
    strategy.extended._tpu_devices = np.array(cores, object)[:, None]
    strategy.extended._device_input_worker_devices = {cores[0]: cores}
    settings = {"Runtime.precision": "mixed_bfloat16", "Runtime.accumulation_steps": 2}
    with mock.patch.object(Devices, "strategy", strategy):
        rig = Rig(settings | {"Runtime.num_devices": 2})
        kinds = collections.Counter(op.op for op in rig.operations(rig.feed(rig.batch())))
    # One program accumulates, and one sums over the cores and updates.
    assert kinds["TPUReplicateMetadata"] == 2
    assert kinds["CrossReplicaSum"] > 0
