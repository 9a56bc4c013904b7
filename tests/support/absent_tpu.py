"""Takes all that would run on a TPU through the real TPUStrategy and TensorFlow's TPU bridge.

python -m tests.support.absent_tpu HOSTS DATA_DIR RUN_FOLDER

Only the topology is a stand-in, with CPUs for cores. A function with a TPU program in it is traced
and passed to the bridge, and gives zeros, since it cannot run.
"""

import itertools
import json
import os
import sys
import types
from unittest import mock

from trainer.runtime.process import prepare_process

prepare_process()

import tensorflow as tf  # noqa: E402
from tensorflow.python import pywrap_mlir  # noqa: E402, TID251

from tests.support import runs  # noqa: E402
from tests.support.processes import free_addresses  # noqa: E402
from trainer.datasets.cache import IndexCache  # noqa: E402
from trainer.datasets.discovery import discover, open_images  # noqa: E402
from trainer.datasets.source import Request  # noqa: E402
from trainer.doctor import probe  # noqa: E402
from trainer.monitor import Monitor  # noqa: E402
from trainer.planning.plan import BatchLayout  # noqa: E402
from trainer.planning.schedule import Schedule  # noqa: E402
from trainer.records.run import Progress  # noqa: E402
from trainer.runs.checkpoints import Checkpoint, Checkpoints  # noqa: E402
from trainer.runtime import tpu_host  # noqa: E402
from trainer.runtime.cluster import Cluster  # noqa: E402
from trainer.runtime.devices import Devices  # noqa: E402
from trainer.runtime.peers import Peers  # noqa: E402
from trainer.training import race  # noqa: E402
from trainer.training.evaluator import Evaluator  # noqa: E402
from trainer.training.feed import Feed  # noqa: E402
from trainer.training.losses import multi_label_classification  # noqa: E402
from trainer.training.state import TrainState  # noqa: E402
from trainer.training.step import TrainStep  # noqa: E402


class Core(str):
    """The name of a CPU, which TPUStrategy takes for a TPU's."""

    def __contains__(self, part):
        return part == "device:TPU:" or super().__contains__(part)


def stand_in_topology(cores, hosts):
    devices = [types.SimpleNamespace(name=Core(core)) for core in cores]
    metadata = types.SimpleNamespace(
        num_cores=2, num_hosts=hosts, num_of_cores_per_host=2 // hosts, devices=devices
    )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver
    resolver.get_tpu_system_metadata = lambda _: metadata
    tf.tpu.experimental.initialize_tpu_system = lambda _: mock.Mock(mesh_shape=[1, 1, 1, 2])
    for name in ("list_physical_devices", "list_logical_devices"):
        real = getattr(tf.config, name)
        setattr(
            tf.config, name, lambda kind=None, real=real: cores if kind == "TPU" else real(kind)
        )
    os.environ["TPU_ACCELERATOR_TYPE"] = "v3-8"


def bridge_instead_of_running(programs):
    function_class = type(tf.function(lambda: None))
    call = function_class.__call__

    def bridged(function, *arguments, **keywords):
        if not tf.executing_eagerly():
            return call(function, *arguments, **keywords)
        traced = function.get_concrete_function(*arguments, **keywords)
        if b"TPUReplicateMetadata" not in traced.graph.as_graph_def().SerializeToString():
            return call(function, *arguments, **keywords)
        programs.append(
            pywrap_mlir.import_function(traced, "tf-replicated-clustering-bridge-v2", False)
        )
        return tf.nest.map_structure(zeros, traced.structured_outputs, expand_composites=True)

    def zeros(like):
        return tf.zeros([4 if side is None else side for side in like.shape], like.dtype)

    function_class.__call__ = bridged


def main(hosts, data_dir, folder):
    settings = {
        "Runtime.strategy": "tpu",
        "Input.mixup_alpha": 1,
        "Input.eval_flip": True,
        "Recipe.ema_decay": 0.9,
    }
    if hosts > 1:
        settings |= {
            "Recipe.optimizer": "lamb",
            "Recipe.loss": "binary_cross_entropy",
            "Input.augment": "rand_augment",
            "Input.erase_probability": 0.5,
            "Input.repeats": 2,
        }
    if hosts == 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        cores = [f"/job:localhost/replica:0/task:0/device:CPU:{core}" for core in (0, 1)]
    else:
        addresses = free_addresses(hosts)
        servers = [tpu_host.start_server(int(a.rpartition(":")[2])) for a in addresses]  # noqa: F841
        settings["Runtime.tpu"] = ",".join(f"grpc://{address}" for address in addresses)
        cores = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(hosts)]
    stand_in_topology(cores, hosts)
    bridge_instead_of_running(programs := [])

    config = runs.config(data_dir, None, settings, "dropping" if hosts > 1 else "tiny")
    images = open_images(discover(data_dir), Request(config.input))
    devices = Devices.from_config(config, Cluster())
    state, found = TrainState(config, devices, 3), {}

    def note(name):
        found[name] = [
            {
                "programs": text.count("tf_device.cluster_func"),
                "all_reduces": text.count("tf.CrossReplicaSum"),
                "on_the_host": text.count("XlaHostCompute") + text.count("XlaRecvAtHost"),
            }
            for text in programs
        ]
        programs.clear()

    for name, passes in (("training", 1), ("accumulation", 2)):
        layout = BatchLayout(2, passes, 4 // passes)
        step = TrainStep(config, devices, state, layout, Schedule(config.recipe, 6))
        batches = Feed(config, devices, images.splits["train"], layout).start(0, 16)
        step.run(batches, 1)
        note(name)
    found["labels"] = [part.numpy().tolist() for part in next(batches)["label"].values]
    evaluator = Evaluator(config, devices, state, images.splits["validation"], 4)
    for trial in evaluator.trials():
        trial.run(1)
    note("evaluation")
    evaluator.main.per_image(Monitor(), lambda: None)
    note("predictions")
    with mock.patch("trainer.runtime.devices.open_devices", lambda *_: devices):
        list(probe._checks(config, Peers(Cluster())))
    note("doctor")
    if hosts > 1:
        images.read_as_label_sets()
        objective = multi_label_classification(config, images.label_sets)
        step = TrainStep(config, devices, state, layout, Schedule(config.recipe, 6), objective)
        step.run(batches, 1)
        of_sets = Evaluator(config, devices, state, images.splits["validation"], 4, images=images)
        for trial in of_sets.trials():
            trial.run(1)
        note("several labels")
        with_sam = config.updated({"Recipe.sam_rho": 0.05, "Recipe.sam_every_steps": 1})
        TrainStep(with_sam, devices, state, layout, Schedule(config.recipe, 6)).run(batches, 1)
        note("SAM")
    if hosts == 1:
        resnet = runs.config(None, None, settings | {"Model.stochastic_depth": 0.5}, None)
        seconds = mock.Mock(side_effect=itertools.cycle([1, *[2, 1] * 5]))
        with mock.patch.object(race, "seconds_per_call", seconds):
            race.choose_layers(resnet, devices, Peers(Cluster()), 2, IndexCache())
        programs[:] = dict.fromkeys(programs)
        note("race")

    save = tf.raw_ops.SaveV2
    tf.raw_ops.SaveV2 = lambda **op: (found.update(saved_on=tf.identity(0.0).device), save(**op))
    Checkpoints(folder).save(Checkpoint(Progress(steps_per_epoch=6), state.read()), keep=2)
    found["device"] = [devices.hardware.name, devices.hardware.memory_bytes]
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
