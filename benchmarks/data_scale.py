"""Indexing at ImageNet's count, and the speed and memory of `prepare` at two sizes.

python -m benchmarks.data_scale FOLDER_OF_IMAGENET_JPEGS
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainer.datasets.labels.classes import IMAGENET_IMAGES

INDEX = """
import sys
from trainer.datasets.discovery import discover, open_images
from trainer.datasets.source import Request
open_images(discover(sys.argv[1]), Request()).describe()
"""


def link_tree(root: Path, originals: list[Path], counts: dict[str, int], classes: int) -> None:
    for split, count in counts.items():
        for label in range(classes):
            (root / split / f"n{label:08}").mkdir(parents=True)
        for number, original in zip(range(count), itertools.cycle(originals)):
            name = f"n{number % classes:08}"
            os.link(original, f"{root}/{split}/{name}/{name}_{number}.JPEG")


def report(title: str, *arguments: object, images: int = 0) -> None:
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    seconds, cores = time.perf_counter() - started, len(os.sched_getaffinity(0))
    rate = f", {images / seconds / cores:,.0f} images/s per core" if images else ""
    print(f"{title}: {seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB at peak{rate}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["RESNET_TRAINER_CACHE"] = str(scratch / "cache")
        found = sorted(parser.parse_args().jpegs.rglob("*.JPEG"))[:200]
        jpegs = [Path(shutil.copy(path, scratch)) for path in found]
        for images in (5000, 50_000):
            source, shards = scratch / f"source-{images}", scratch / "shards"
            link_tree(source, jpegs, {"train": images - 200, "val": 200}, classes=200)
            command = ("-m", "trainer", "prepare", source, shards)
            report(f"prepare, {images:,} images", *command, images=images)
            shutil.rmtree(shards)
        link_tree(scratch / "full", jpegs, IMAGENET_IMAGES, classes=1000)
        for title in ("first index", "cached index"):
            report(title, "-c", INDEX, scratch / "full")
