"""Our ResNet-50 step against Model Garden's: 224 px, batch 16, float32, a process a measurement.

python -m benchmarks.step_speed
"""

import argparse
import functools
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.interleave import compare

BATCH, WARM_UP_STEPS, TIMED_STEPS = 16, 2, 4


def garden() -> Callable[[int], object]:
    import tensorflow as tf
    import tf_keras as keras
    from official.vision.modeling import classification_model
    from official.vision.modeling.backbones import resnet

    decay = keras.regularizers.l2(5e-5)
    backbone = resnet.ResNet(50, kernel_regularizer=decay)
    model = classification_model.ClassificationModel(backbone, 1000, kernel_regularizer=decay)
    optimizer = keras.optimizers.legacy.SGD(0.001, 0.9, nesterov=True)
    images, labels = tf.random.normal((BATCH, 224, 224, 3)), tf.range(BATCH)

    @tf.function
    def loop(steps: tf.Tensor) -> None:
        for _ in tf.range(steps):
            with tf.GradientTape() as tape:
                logits = model(images, training=True)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_mean(losses) + tf.add_n(model.losses)
            optimizer.minimize(loss, model.trainable_variables, tape=tape)

    return lambda steps: loop(tf.constant(steps))


def ours() -> Callable[[int], object]:
    import trainer

    config = trainer.load_config([], [f"Recipe.batch_size = {BATCH}"])
    from trainer.runtime.cluster import Cluster
    from trainer.runtime.devices import Devices
    from trainer.training.feed import noise
    from trainer.training.plan import BatchLayout
    from trainer.training.state import TrainState
    from trainer.training.step import TrainStep
    from trainer.training.timeline import Timeline

    devices, layout = Devices(config.runtime, Cluster()), BatchLayout(1, 1, BATCH)
    state = TrainState(config, devices, 1000)
    step = TrainStep(config, devices, state, layout, Timeline(config.recipe, 1000))
    return functools.partial(step.run, noise(devices.strategy, BATCH, 224))


def measure_here(side: str) -> dict[str, float]:
    run = {"garden": garden, "ours": ours}[side]()
    run(WARM_UP_STEPS)
    started = time.perf_counter()
    run(TIMED_STEPS)
    return {
        "images/s": BATCH * TIMED_STEPS / (time.perf_counter() - started),
        "GB at peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def measure_apart(side: str, **environment: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.step_speed", "--side", side]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return json.loads(done.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["garden", "ours"], help="measure only this, once")
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_here(arguments.side)))
    else:
        # Whether TensorFlow turns oneDNN on by itself depends on the CPU.
        sides = {
            "Model Garden with oneDNN": lambda: measure_apart("garden", TF_ENABLE_ONEDNN_OPTS="1"),
            "Model Garden without": lambda: measure_apart("garden", TF_ENABLE_ONEDNN_OPTS="0"),
            "ours": lambda: measure_apart("ours"),
        }
        compare(sides, arguments.rounds)
