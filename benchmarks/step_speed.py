"""Our ResNet-50 step against the peers': 224 px, batch 16, float32, a process a measurement.

python -m benchmarks.step_speed
"""

import argparse
import functools
import json
import resource
import time
from collections.abc import Callable

import trainer
from benchmarks.interleave import apart, compare, peer
from benchmarks.steps import garden_step, training_step

BATCH, WARM_UP_STEPS, TIMED_STEPS = 16, 2, 4
FLOPS_PER_IMAGE = 3 * 2 * 4.09e9
Run = Callable[[int], object]


def garden() -> Run:
    import tensorflow as tf

    step, images, labels = garden_step(), tf.random.normal((BATCH, 224, 224, 3)), tf.range(BATCH)

    @tf.function
    def loop(steps: tf.Tensor) -> None:
        for _ in tf.range(steps):
            step(images, labels)

    return lambda steps: loop(tf.constant(steps))


def ours() -> Run:
    config = trainer.load_config([], [f"Recipe.batch_size = {BATCH}"])
    from trainer.training.feed import noise

    step, _, devices, _ = training_step(config)
    return functools.partial(step.run, noise(config, devices, BATCH, 224))


def matrix_products() -> Run:
    """A step's arithmetic as large matrix products, which no convolution outruns."""
    import numpy as np

    count = 4
    side = round((BATCH * FLOPS_PER_IMAGE / count / 2) ** (1 / 3))
    matrix = np.random.default_rng(0).random((side, side), np.float32)
    other, product = matrix.copy(), matrix.copy()
    return lambda steps: [np.matmul(matrix, other, out=product) for _ in range(steps * count)]


SIDES = {"garden": garden, "ours": ours, "limit": matrix_products}


def measure_here(side: str) -> dict[str, float]:
    run = SIDES[side]()
    run(WARM_UP_STEPS)
    started = time.perf_counter()
    run(TIMED_STEPS)
    speed = {"images/s": BATCH * TIMED_STEPS / (time.perf_counter() - started)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return speed if side == "limit" else speed | {"GB at peak": peak}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=SIDES, help="measure only this, once")
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_here(arguments.side)))
    else:
        side = functools.partial(apart, "-m", "benchmarks.step_speed", "--side")
        sides = {
            "ours": lambda: side("ours"),
            # Whether TensorFlow turns oneDNN on by itself depends on the CPU.
            "Model Garden as it comes": lambda: side("garden"),
            "Model Garden with oneDNN": lambda: side("garden", TF_ENABLE_ONEDNN_OPTS="1"),
            "torchvision, channels last": lambda: peer("torch_speed.py", "step"),
            "the limit of matrix products": lambda: side("limit"),
        }
        compare(sides, arguments.rounds)
