"""Our networks against timm's on a CPU, eager and compiled: 224 px, batch 16, in turns of a step.

python -m benchmarks.cpu_speed [--precision mixed_bfloat16] [CASE ...]
"""

import argparse
import functools
from collections.abc import Callable

import trainer
from benchmarks.interleave import PEERS_PYTHON, Player, take_turns
from benchmarks.peers.turns import serve
from benchmarks.steps import training_step
from trainer.runtime import machine

BATCH = 16
CASES = {
    "resnet50": ("resnet50", "sgd"),
    "dinov2": ("vit_small_patch14_dinov2", "adamw"),
    "dinov2-forward": ("vit_small_patch14_dinov2", "forward"),
    "convnext": ("convnext_tiny", "adamw"),
}
# PyTorch gains as much as we do when glibc keeps the memory that is freed.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_MMAP_MAX_": "0"}


def ours(network: str, work: str, precision: str) -> Callable[[], object]:
    settings = {"Model.name": network, "Input.image_size": 224, "Recipe.batch_size": BATCH}
    settings |= {"Model.stochastic_depth": 0, "Runtime.precision": precision}
    if work == "adamw":
        settings |= {"Recipe.optimizer": work, "Recipe.learning_rate": 1e-5}
    config = trainer.load_config([], settings)
    import tensorflow as tf

    from trainer.models import cpu_kernels
    from trainer.models.factory import build_model
    from trainer.training.feed import noise

    if work == "forward":
        model = cpu_kernels.enabled()(build_model(config, 1000, precision).call)
        return functools.partial(
            tf.function(model, autograph=False), tf.random.normal([BATCH, 224, 224, 3])
        )
    step, _, devices, _ = training_step(config)
    return functools.partial(step.run, noise(config, devices, BATCH, 224), 1)


def compare(case: str, precision: str, rounds: int) -> None:
    flags = [case, f"--precision={precision}", "--as_a_side"]
    sides = {"ours": [Player("-m", "benchmarks.cpu_speed", *flags)]}
    for mode in ("eager", "compiled"):
        words = ["benchmarks/peers/torch_speed.py", "timm", *CASES[case], precision, mode]
        sides[f"timm, {mode}"] = [Player(*words, python=PEERS_PYTHON, **_KEEP_MEMORY)]
    print(f"{case} in {precision} on {machine.cpu_name()}. Each ratio is ours over that side's.")
    take_turns(sides, ["images/s", "GB at peak"], rounds, first_over_each=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--precision", default="float32", choices=["float32", "mixed_bfloat16"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--as_a_side", action="store_true", help="be our side of the first case")
    given = parser.parse_args()
    if given.as_a_side:
        serve(ours(*CASES[given.cases[0]], given.precision), BATCH)
    for name in given.cases:
        compare(name, given.precision, given.rounds)
