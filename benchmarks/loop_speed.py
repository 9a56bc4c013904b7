"""What `train` adds around the step: the loop, start-up, checkpoints and a second worker.

python -m benchmarks.loop_speed FOLDER_OF_IMAGENET_JPEGS
"""

import argparse
import itertools
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.interleave import apart, compare, result_of, start
from benchmarks.shards import read_jpegs, write_shards
from trainer.runtime.cluster import loopback_cluster

# Each row of a timing is a loop's start, its end and its images, in seconds since the launch.
TIMED = ("-m", "benchmarks.timed_training")
RESNET = ["Runtime.steps_per_loop = 1"]


def images_per_second(loops: list[list[float]]) -> float:
    """After the first loop, with all that lies between the others counted in."""
    _, ends, images = np.array(loops).T
    return images[1:].sum() / (ends[-1] - ends[0])


def near_free_loop(data: str) -> dict[str, float]:
    bindings = ["Model.builder = @benchmarks.networks.near_free", "Runtime.xla = True"]
    bindings += ["Recipe.batch_size = 64", "Recipe.learning_rate = 0.0001"]
    loops = apart(*TIMED, 190, data, *bindings)["loops"]
    return {"images/s": images_per_second([loop for loop in loops if loop[2] > 64 * 8])}


def input_alone(data: str) -> dict[str, float]:
    bindings = ["Benchmark.data = ['input_only']", "Benchmark.batch_sizes = [64]", data]
    bindings += ["Benchmark.runs = 1", "Benchmark.steps = 128", "Benchmark.warmup_steps = 16"]
    flags = (f"--gin_param={binding}" for binding in bindings)
    (result,) = apart("-m", "trainer", "benchmark", "--json", *flags)["results"]
    return {"images/s": result["images_per_second"]}


def launch_and_save(data: str) -> dict[str, float]:
    bindings = [*RESNET, "Recipe.batch_size = 16", "Run.checkpoint_every_steps = 2"]
    loops = apart(*TIMED, 5, data, *bindings)["loops"]
    gaps = [after[0] - before[1] for before, after in itertools.pairwise(loops)]
    return {
        "s from launch to the end of the first step": loops[0][1],
        "s stalled by a checkpoint": statistics.mean(gaps[1::2]),
    }


def per_worker(data: str, count: int) -> dict[str, float]:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as run:
        bindings = [*RESNET, f"Recipe.batch_size = {16 * count}", f"Run.model_dir = '{run}'"]
        workers = [
            start(*TIMED, 4, data, *bindings, core=core, **environment)
            for core, environment in zip(
                cores, loopback_cluster(count) if count > 1 else [{}], strict=False
            )
        ]
        chief, *_ = map(result_of, workers)
    return {"images/s a worker": images_per_second(chief["loops"]) / count}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RESNET_TRAINER_CACHE"] = f"{scratch}/cache"
        split = write_shards(read_jpegs(arguments.jpegs), Path(scratch, "shards"))
        data = f"Input.data_dir = '{split.folder}'"
        for sides in (
            {
                "input alone": lambda: input_alone(data),
                "the whole loop": lambda: near_free_loop(data),
            },
            {"ResNet-50, batch 16": lambda: launch_and_save(data)},
            {
                "one worker on one core": lambda: per_worker(data, 1),
                "two workers on a core each": lambda: per_worker(data, 2),
            },
        ):
            compare(sides, arguments.rounds)
