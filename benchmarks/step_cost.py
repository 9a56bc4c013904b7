"""XLA's count of FLOPs and bytes for our step and Model Garden's: 224 px, batch 16, float32.

python -m benchmarks.step_cost
"""

import tempfile
from pathlib import Path
from typing import Any

import trainer
from benchmarks.interleave import compare, peer
from benchmarks.steps import garden_step, training_step

BATCH = 16


def cost(*programs: tuple[Any, ...]) -> dict[str, float]:
    """Each program is a function and its arguments."""
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.hlo") for number in range(len(programs))]
        for file, (function, *arguments) in zip(files, programs, strict=True):
            compiled = tf.function(function, jit_compile=True)
            file.write_text(compiled.experimental_get_compiler_ir(*arguments)("optimized_hlo"))
        return peer("hlo_cost.py", *files)


def ours(*bindings: str) -> dict[str, float]:
    config = trainer.load_config([], [f"Recipe.batch_size = {BATCH}", *bindings])
    import tensorflow as tf

    from trainer.training.feed import noise

    step, state, devices, _ = training_step(config)
    batch = next(noise(config, devices, BATCH, 224))
    parts = [*(tf.zeros(weight.shape) for weight in state.optimizer.weights), tf.zeros(4)]
    statistics = tf.zeros(1 + sum(v.shape.num_elements() for v in state.statistics))
    return cost((step.forward_backward, batch), (step.update, parts, statistics, None))


def garden() -> dict[str, float]:
    import tensorflow as tf

    return cost((garden_step(), tf.zeros((BATCH, 224, 224, 3)), tf.range(BATCH)))


if __name__ == "__main__":
    trainer.load_config()  # Sets TensorFlow's switches.
    sides = {
        "Model Garden": garden,
        "ours": ours,
        "ours, with the bicubic resize": lambda: ours("Runtime.resize_on = 'device'"),
    }
    compare(sides, rounds=1)
