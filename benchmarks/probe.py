"""A probe, the same in a short script, and fine-tuning, each as a whole process with no cache.

python -m benchmarks.probe SET ... [--sides probe script fine-tuning] [--gin_param BINDING]
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.interleave import FLOAT32, apart, peer

SIDES = ["probe", "script", "fine-tuning"]


def top_1(side: str, data: Path, weights: str, bindings: list[str]) -> float:
    """A set has the class folders of `train`, and those of `test` or `val`."""
    if side == "script":
        scored = next(data / name for name in ("val", "test") if (data / name).is_dir())
        return peer("timm_probe.py", data / "train", scored, weights)["top_1"]
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--data_dir={data}", f"--model_dir={scratch}/run", f"--weights={weights}"]
        flags += ["--gin_file=probe.gin"] if side == "probe" else []
        flags += [FLOAT32, *(f"--gin_param={binding}" for binding in bindings)]
        words = ["-m", "trainer", "train", "--json", *flags]
        return apart(*words, RESNET_TRAINER_CACHE=f"{scratch}/cache")["top_1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--weights", default="timm/vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--gin_param", action="append", default=[], help="For our sides")
    given, scores = parser.parse_args(), defaultdict(list)
    for folder in given.sets:
        for name in given.sides:
            began = time.monotonic()
            scores[name].append(top_1(name, folder, given.weights, given.gin_param))
            seconds = time.monotonic() - began
            print(f"{folder.name}, {name}: {scores[name][-1]:.1%} in {seconds:.0f} s", flush=True)
    for name, found in scores.items():
        print(f"{name}: mean top-1 {statistics.mean(found):.1%}")
