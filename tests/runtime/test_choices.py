import json

import pytest

import trainer
from trainer.config import Runtime
from trainer.errors import UsageError
from trainer.runtime import machine
from trainer.runtime.choices import Hardware, choose
from trainer.runtime.cluster import Cluster, read_cluster
from trainer.runtime.devices import Devices

CPU = Hardware("cpu", "Xeon", 1, 2**36)
V100S = Hardware("gpu", "V100", 4, 2**34, (7, 0))
A10G = Hardware("gpu", "A10G", 1, 2**34, (8, 6))
TPU = Hardware("tpu", "TPU core", 8, 2**33)
ALONE, PAIR = Cluster(), Cluster(("a:1", "b:1"), 1)


@pytest.mark.parametrize(
    ("hardware", "cluster", "asked", "expected"),
    [
        (CPU, ALONE, {}, ("one_device", "float32", False, None, 1)),
        (V100S, ALONE, {}, ("mirrored", "mixed_float16", True, "nccl", 4)),
        (V100S, PAIR, {}, ("multi_worker_mirrored", "mixed_float16", True, "nccl", 8)),
        (CPU, PAIR, {}, ("multi_worker_mirrored", "float32", False, "ring", 2)),
        (A10G, ALONE, {}, ("one_device", "mixed_bfloat16", True, None, 1)),
        (TPU, ALONE, {}, ("tpu", "mixed_bfloat16", True, None, 8)),
        (V100S, ALONE, {"num_devices": 1}, ("one_device", "mixed_float16", True, None, 1)),
        (
            V100S,
            ALONE,
            {"strategy": "central_storage"},
            ("central_storage", "float32", False, None, 4),
        ),
    ],
)
def test_auto(hardware, cluster, asked, expected):
    chosen = choose(Runtime(**asked), hardware, cluster)
    assert (
        chosen.strategy,
        chosen.precision,
        chosen.xla,
        chosen.all_reduce,
        chosen.replicas,
    ) == expected


@pytest.mark.parametrize(
    ("hardware", "cluster", "asked", "message"),
    [
        (V100S, ALONE, {"precision": "mixed_bfloat16"}, "V100 has no bfloat16"),
        (V100S, ALONE, {"num_devices": 8}, "has 4 × V100"),
        (V100S, ALONE, {"num_devices": 3, "all_reduce": "hierarchical_copy"}, "even number"),
        (V100S, PAIR, {"strategy": "mirrored"}, "TF_CONFIG lists 2 workers"),
        (V100S, ALONE, {"strategy": "multi_worker_mirrored"}, "needs TF_CONFIG"),
        (TPU, ALONE, {"precision": "mixed_float16"}, "cannot run mixed_float16"),
        (CPU, ALONE, {"num_devices": 2, "all_reduce": "nccl"}, "needs a GPU"),
        (CPU, PAIR, {"num_devices": 2}, "exactly one device"),
    ],
)
def test_refusals(hardware, cluster, asked, message):
    with pytest.raises(UsageError, match=message):
        choose(Runtime(**asked), hardware, cluster)


@pytest.mark.parametrize(
    ("asked", "message"), [({"device": "gpu"}, "no GPU"), ({"strategy": "tpu"}, "no TPU")]
)
def test_absent_hardware_is_an_error(asked, message):
    with pytest.raises(UsageError, match=message):
        Devices(Runtime(**asked), ALONE)


@pytest.mark.parametrize("sign", ["gpu_memory_bytes", "has_tpu_chips"])
def test_an_accelerator_that_tensorflow_cannot_use_is_not_passed_over(monkeypatch, sign):
    monkeypatch.setattr(machine, sign, lambda: [2**34])
    with pytest.raises(UsageError, match="TensorFlow cannot.*Runtime.device = 'cpu'"):
        Devices(Runtime(), ALONE)
    assert Devices(Runtime(device="cpu"), ALONE).hardware.kind == "cpu"


@pytest.mark.parametrize("chief", ["chief", "master"])
def test_the_chief_comes_first(monkeypatch, chief):
    jobs = {"worker": ["w:1", "w:2"], chief: ["c:1"]}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 1}})
    )
    assert read_cluster() == Cluster(("c:1", "w:1", "w:2"), 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'cluster': 1}", "not JSON"),
        ("[1]", "not a JSON object"),
        ('{"cluster": {"worker": ["a:1"]}}', '"task"'),
        ('{"cluster": {"worker": "a:1"}, "task": {}}', "not a list"),
        ('{"cluster": {"worker": ["a"]}, "task": {}}', "not host:port"),
        ('{"cluster": {"worker": ["a:1", "a:1"]}, "task": {}}', "twice"),
        ('{"cluster": {"ps": ["a:1"]}, "task": {}}', "not a role"),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}', "not in the"),
    ],
)
def test_malformed_tf_config(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UsageError, match=f"TF_CONFIG is malformed: .*{message}"):
        read_cluster()


def test_what_follows_from_xla():
    assert [choose(Runtime(), kind, ALONE).resize_on for kind in (CPU, V100S, TPU)] == [
        "host",
        "device",
        "device",
    ]
    assert [choose(Runtime(), kind, ALONE).resize_by for kind in (V100S, TPU)] == [
        "gather",
        "matmul",
    ]
    shared = [
        choose(Runtime(), kind, ALONE, cross_replica_batch_norm=True) for kind in (V100S, A10G, TPU)
    ]
    assert [(one.xla, one.resize_on) for one in shared] == [
        (False, "host"),
        (True, "device"),
        (True, "device"),
    ]


def test_nccl_sends_float16_but_not_bfloat16():
    half = Runtime(half_precision_all_reduce=True)
    assert choose(half, V100S, PAIR).all_reduce == "nccl"
    with pytest.raises(UsageError, match="cannot send bfloat16"):
        choose(half, A10G, PAIR)


@pytest.mark.parametrize(
    ("hardware", "workers", "halved"),
    [(V100S, 2, True), (V100S, 1, False), (A10G, 2, False), (CPU, 2, False)],
)
def test_gradients_are_halved_between_machines_where_that_works(hardware, workers, halved):
    runtime = trainer.load_config(["hardware/multi_worker.gin"]).runtime
    cluster = Cluster(tuple(f"host{n}:1" for n in range(workers)))
    assert choose(runtime, hardware, cluster).half_precision_all_reduce is halved
