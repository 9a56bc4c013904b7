"""How the time and memory of identifying pictures and holding some out grow with their number.

python -m benchmarks.identity_scale 50000 500000
"""

from __future__ import annotations

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.config import Input
from trainer.datasets.discovery import discover, open_images
from trainer.datasets.source import Request

_CLASSES, _SIDE, _TWIN_EVERY = 10, 48, 100


def write_class(folder: Path, count: int, seed: int) -> None:
    """Small pictures, so that decoding does not hide the rest. Some have a smaller copy."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (12, 12), np.uint8))
        picture = coarse.resize((_SIDE, _SIDE))
        picture.save(folder / f"{number}.jpg", quality=90)
        if number % _TWIN_EVERY == 0:
            picture.resize((32, 32)).save(folder / f"{number} small.jpg", quality=80)


def start(root: Path) -> tuple[float, float, int]:
    """Returns the seconds, the peak memory in MB, and how many copies were parted."""
    began, options = time.monotonic(), Input(data_dir=str(root), holdout_fraction=0.2)
    images = open_images(discover(options.data_dir, options), Request(options))
    seconds, peak = time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trained, held = (
        {name.replace(" small", "") for name in split.names} for split in images.splits.values()
    )
    return seconds, peak / 1e3, len(trained & held)


def main() -> None:
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            root, os.environ["RESNET_TRAINER_CACHE"] = Path(scratch, "data"), f"{scratch}/cache"
            with multiprocessing.Pool() as pool:
                tasks = [(root / f"c{n}", count // _CLASSES, n) for n in range(_CLASSES)]
                pool.starmap(write_class, tasks)
            for which in ("first", "later"):
                with ProcessPoolExecutor(1) as fresh:
                    seconds, megabytes, parted = fresh.submit(start, root).result()
                print(
                    f"{count:,} pictures, {which} start: {seconds:.1f} s, {megabytes:,.0f} MB; "
                    f"{parted} of {count // _TWIN_EVERY:,} copies parted"
                )


if __name__ == "__main__":
    main()
