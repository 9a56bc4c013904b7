"""What can be shown of the TPU path without a TPU."""

import collections
import os
import re
import socket
import sys
import types
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.support import data, gcs, runs
from tests.support.processes import free_addresses
from tests.support.rig import Rig
from trainer.cli.main import main
from trainer.config import Runtime
from trainer.errors import UsageError
from trainer.runtime import machine, process, tpu_host
from trainer.runtime.cluster import Cluster
from trainer.runtime.devices import Devices


class StandInTpu:
    """Eight cores behind TensorFlow's TPU calls, which fail if they come in the wrong order."""

    POD = ("pod", "z", "p")

    def __init__(self):
        self.mesh_shape, self.accelerator_type = [2, 2, 1, 2], "v3-32"
        self.connected = self.initialized = None

    def resolve(self, name, zone=None, project=None):
        # TensorFlow would ask a metadata server for any part of a pod's name that is missing.
        if (name, zone, project) not in (("local", None, None), self.POD):
            raise ValueError(f"no TPU {name} in {zone} of {project}")
        return types.SimpleNamespace(
            name=name,
            cluster_spec=lambda: tf.train.ClusterSpec({"worker": ["h0:8470"]}),
            _cloud_tpu_client=types.SimpleNamespace(accelerator_type=lambda: self.accelerator_type),
        )

    def connect(self, resolver):
        assert resolver.name != "local", "A VM's own TPU has no cluster."
        assert self.initialized is None, "Connecting resets the TPU system."
        if "https_proxy" in os.environ:
            assert os.environ["no_grpc_proxy"] == "h0", "gRPC would hang."  # noqa: SIM112
        self.connected = resolver

    def initialize(self, resolver):
        assert resolver.name == "local" or self.connected is resolver, "The pod is not connected."
        assert self.initialized is not resolver, "Initialising again wipes the TPU's memory."
        self.initialized = resolver
        return types.SimpleNamespace(mesh_shape=self.mesh_shape)

    def cores(self, kind):
        return range(8 if kind == "TPU" and self.initialized else 0)

    def strategy(self, resolver):
        assert self.initialized is resolver, "The TPU system is not initialised."
        return types.SimpleNamespace(tpu=resolver.name, num_replicas_in_sync=8)


@pytest.fixture
def tpu(monkeypatch):
    tpu = StandInTpu()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", tpu.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", tpu.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", tpu.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", tpu.strategy)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * (kind == "TPU"))
    monkeypatch.setattr(tf.config, "list_logical_devices", tpu.cores)
    return tpu


POD = Runtime(tpu="pod", tpu_zone="z", tpu_project="p")


@pytest.mark.parametrize("name", [None, "local"])
def test_set_up_on_a_tpu_vm(tpu, monkeypatch, name):
    if name:
        monkeypatch.setenv("TPU_NAME", name)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v3-8")
    devices = Devices(Runtime(), Cluster())
    assert (devices.strategy.tpu, devices.strategy.num_replicas_in_sync) == ("local", 8)
    assert (devices.choices.replicas, devices.choices.precision) == (8, "mixed_bfloat16")


def test_set_up_on_a_pod(tpu, monkeypatch):
    monkeypatch.setattr(os, "environ", {"https_proxy": "http://127.0.0.1:1"})
    devices = Devices(POD, Cluster())
    assert (devices.strategy.tpu, devices.choices.replicas) == ("pod", 8)
    assert os.environ["no_grpc_proxy"] == "h0"  # noqa: SIM112


def test_a_pod_that_does_not_exist_is_named(tpu):
    with pytest.raises(UsageError, match="Cannot start the TPU other: .*tpu_zone and tpu_project"):
        Devices(Runtime(tpu="other", tpu_zone="z", tpu_project="p"), Cluster())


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


@pytest.mark.slow
def test_the_whole_resnet50_step_is_one_static_xla_program_in_bfloat16():
    rig = Rig({"Runtime.precision": "mixed_bfloat16", "Input.image_size": 32}, network=None)

    @tf.function(jit_compile=True)
    def whole_step(batch):
        rig.step._train(batch, None)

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


def test_a_run_in_a_bucket_names_its_pod_before_tensorflow_is_imported(
    folders, tmp_path, processes
):
    """A stand-in for libtpu names a plug-in, which TensorFlow's import would fail to load."""
    data.write(tmp_path / "site/libtpu.py", b"def get_library_path(): return '/absent/libtpu.so'")
    stored = f"Runtime.tpu = 'grpc://127.0.0.1:1'\nInput.data_dir = '{folders}'"
    data.write(tmp_path / "bucket/run/operative_config.gin", stored.encode())
    with gcs.Emulator(tmp_path / "bucket", tmp_path) as bucket:
        env = bucket.environment | {"PYTHONPATH": str(tmp_path / "site")}
        job = processes.command("train", "--json", "--model_dir", "gs://bucket/run", env=env)
        assert "The hosts of the TPU grpc://127.0.0.1:1 cannot read" in job.result(2)["error"]
        bucket.shutdown()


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


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_all_that_runs_on_a_tpu_passes_the_bridge(shards, tmp_path, processes, hosts):
    words = ("-m", "tests.support.absent_tpu", hosts, shards, tmp_path)
    found = processes.program(sys.executable, *words).result()
    parts = ("training", "accumulation", "evaluation", "predictions", "doctor")
    programs = {part: {call["programs"] for call in found[part]} for part in parts}
    assert programs == {part: {1} for part in parts} | {"accumulation": {2}}
    assert not any(call["on_the_host"] for part in parts for call in found[part])
    assert all(found[part][0]["all_reduces"] for part in ("training", "accumulation", "doctor"))
    if hosts == 1:  # The race: both forms of two heats.
        assert [(call["programs"], call["on_the_host"]) for call in found["race"]] == [(1, 0)] * 4
    else:  # The accumulating step, and the enhanced and the plain evaluation.
        several = [(call["programs"], call["on_the_host"]) for call in found["several labels"]]
        assert several == [(2, 0), (1, 0), (1, 0)]
        assert [(call["programs"], call["on_the_host"]) for call in found["SAM"]] == [(2, 0)]
    assert [len(labels) for labels in found["labels"]] == [2, 2]
    assert found["saved_on"].startswith("/job:localhost/")
    assert found["device"] == ["TPU v3 core", 16 * 2**30]


def plug_in(folder, monkeypatch, device, subsystem):
    for slot, ids in (
        ("00", ("0x8086", "0x0027", "0x004e")),
        ("04", ("0x1ae0", device, subsystem)),
    ):
        for name, value in zip(("vendor", "device", "subsystem_device"), ids, strict=True):
            data.write(folder / slot / name, f"{value}\n".encode())
    monkeypatch.setattr(machine, "PCI_DEVICES", folder)


@pytest.mark.parametrize(
    ("ids", "cores_per_chip", "name", "gib"),
    [
        (("0x0027", "0x004e"), 2, "TPU v2 core", 8),
        (("0x0027", "0x004f"), 2, "TPU v3 core", 16),
        (("0x005e", "0x0050"), 1, "TPU v4 core", 32),
        (("0x0063", "0x00af"), 1, "TPU v5e core", 16),
        (("0x006f", "0x00d1"), 1, "TPU v6e core", 32),
    ],
)
def test_a_cores_memory_is_its_generations(
    tpu, tmp_path, monkeypatch, ids, cores_per_chip, name, gib
):
    plug_in(tmp_path, monkeypatch, *ids)
    tpu.mesh_shape = [2, 2, 1, cores_per_chip]
    devices = Devices(Runtime(), Cluster())
    assert (devices.hardware.name, devices.memory_per_replica) == (name, gib * 2**30)


def test_the_memory_of_an_unknown_generation_is_not_guessed(tpu, tmp_path, monkeypatch):
    plug_in(tmp_path, monkeypatch, "0x0042", "0x0058")  # Google's network card.
    with pytest.raises(UsageError, match="Set Runtime.device_memory_gib"):
        Devices(Runtime(), Cluster())
    assert Devices(Runtime(device_memory_gib=8), Cluster()).memory_per_replica == 8 * 2**30


def test_chips_that_tensorflow_does_not_list_are_not_passed_over(tmp_path, monkeypatch):
    plug_in(tmp_path, monkeypatch, "0x0042", "0x0058")  # Google's network card.
    assert Devices(Runtime(), Cluster()).hardware.kind == "cpu"
    plug_in(tmp_path, monkeypatch, "0x0027", "0x004f")
    with pytest.raises(UsageError, match="This machine has a TPU, but TensorFlow cannot use it"):
        Devices(Runtime(), Cluster())


def test_a_pods_generation_is_asked_of_cloud_tpu(tpu):
    tpu.accelerator_type = "v5litepod-16"
    tpu.mesh_shape = [4, 4, 1, 1]
    assert Devices(POD, Cluster()).hardware.name == "TPU v5e core"


def test_a_tpu_too_new_is_refused_in_the_quick_checks(tmp_path, monkeypatch):
    plug_in(tmp_path, monkeypatch, "0x0076", "0x00f2")
    with pytest.raises(UsageError, match="A TPU 7x. TensorFlow 2.20 drives only"):
        runs.train(tmp_path / "absent", tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "hosts", "bounds"),
    [("v2-32", 4, "2,2,1"), ("v3-64", 8, "2,4,1"), ("v3-1024", 128, "8,16,1"), ("v6e-16", 4, None)],
)
def test_a_host_learns_its_place_in_the_pod(kind, hosts, bounds):
    metadata = {
        "attributes/accelerator-type": kind,
        "attributes/agent-worker-number": "3",
        "attributes/worker-network-endpoints": ",".join(f"a:b:10.0.0.{n}" for n in range(hosts)),
        "network-interfaces/0/ip": "10.0.0.3",
    }
    found = tpu_host.host_environment(metadata.__getitem__)
    assert found.get("TPU_HOST_BOUNDS") == bounds
    assert (found["CLOUD_TPU_TASK_ID"], found["TPU_HOSTNAME_OVERRIDE"]) == ("3", "10.0.0.3")
    assert found["TPU_MESH_CONTROLLER_ADDRESS"] == "10.0.0.0:8476"


def test_serving_without_a_tpu_is_refused_before_any_host_is_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(tpu_host, "_metadata", lambda _: pytest.fail("too late"))
    assert main(["serve_tpu"]) == 2
    assert "This machine has no TPU" in capsys.readouterr().err


SERVE = """
import sys
from trainer.cli.main import run
from trainer.runtime import machine, process, tpu_host
# For the check alone, so that nothing tries to load libtpu.
process.has_libtpu = lambda: sys._getframe(1).f_code.co_name == "serve"
machine.tpu_generation = lambda: machine.TPU_GENERATIONS["v6e"]
tpu_host._metadata = lambda key: "v6e-16" if key.endswith("type") else "127.0.0.1"
run()
"""


@pytest.mark.slow
def test_a_host_serves_until_it_is_stopped(processes):
    [address] = free_addresses(1)
    host, port = address.split(":")
    job = processes.program(sys.executable, "-c", SERVE, "serve_tpu", "--port", port)
    job.until_logged("Serving")
    socket.create_connection((host, int(port)), 5).close()
    job.popen.terminate()
    job.ends_with(143)
