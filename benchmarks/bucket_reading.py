"""What reading gs:// fetches and holds, through TensorFlow's own client and an emulator.

python -m benchmarks.bucket_reading FOLDER_OF_IMAGENET_JPEGS
"""

import argparse
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

from benchmarks.interleave import apart
from benchmarks.shards import read_jpegs, write_folders, write_shards
from trainer.config import Input
from trainer.datasets import samples
from trainer.datasets.discovery import discover
from trainer.datasets.source import Request
from trainer.runtime.process import prepare_process

BATCH, FILES, MEMBERS = 64, 640, 40
# The TPU build's own settings, which the trainer replaces.
AS_THE_TPU_BUILD = {"GCS_READ_CACHE_BLOCK_SIZE_MB": "512", "GCS_READ_CACHE_MAX_SIZE_MB": "163840"}
AS_OTHER_BUILDS = {"GCS_READ_CACHE_BLOCK_SIZE_MB": "64"}


def read(url: str) -> dict[str, float]:
    """An epoch of training, or of a tar its index and then some members at random."""
    prepare_process()
    from trainer.pipeline import batches, order

    split = discover(url).index(Request(splits=("train",))).splits["train"]
    if url.endswith("tars"):
        for item in split.items[:: -len(split.items) // MEMBERS]:
            samples.read_item(item)
    else:
        options = Input(image_size=32, shuffle_buffer=1024, prefetch=1, crop_area=(0.01, 0.02))
        options = Input(**vars(options) | {"crop_min_cover": 0.0})
        stream = order.Stream(0, BATCH, range(BATCH), 0, options.shuffle_buffer)
        for _ in batches.training_batches(split, stream, options, 32, BATCH).take(
            split.images // BATCH
        ):
            pass
    # Unlike ru_maxrss, this does not start from the parent's.
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return {"peak": int(peak) * 1024}


def write_tars(jpegs: list[bytes], folder: Path) -> None:
    files = write_folders(jpegs, folder.with_suffix(".source"), FILES) / "train"
    folder.mkdir()
    with tarfile.open(folder / "set-train-0000.tar", "w") as archive:
        for path in files.rglob("*.JPEG"):
            path.with_suffix(".cls").write_text(path.parent.name[-1])
            archive.add(path, f"{path.stem}.jpg")
            archive.add(path.with_suffix(".cls"), f"{path.stem}.cls")


def measure(jpegs: list[bytes], scratch: Path) -> None:
    from tests.support.gcs import Emulator

    root = scratch / "bucket"
    root.mkdir()
    write_shards(jpegs, root / "shards")
    write_folders(jpegs, root / "files", FILES)
    write_tars(jpegs, root / "tars")
    emulator = Emulator(root, scratch)
    settings = {"ours": {}, "64 MiB blocks": AS_OTHER_BUILDS, "the TPU build's": AS_THE_TPU_BUILD}
    for form in ("shards", "files", "tars"):
        size = sum(path.stat().st_size for path in (root / form).rglob("*") if path.is_file())
        for name, environment in settings.items():
            if form != "shards" and environment is AS_THE_TPU_BUILD:
                continue  # Half a gigabyte for each file takes too long.
            environment = environment | emulator.environment
            environment["RESNET_TRAINER_CACHE"] = str(scratch / "cache")
            command = ("-m", "benchmarks.bucket_reading", "--read", f"gs://bucket/{form}")
            if form == "shards" and name == "ours":
                apart(*command, "--count", **environment)
            before = emulator.bytes_sent
            peak = apart(*command, **environment)["peak"]
            fetched = (emulator.bytes_sent - before) / size
            print(
                f"{form}, {size / 1e6:,.0f} MB, {name}: fetched {fetched:.2f}× that, "
                f"in {peak / 1e9:.2f} GB of memory",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path, nargs="?")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    parser.add_argument("--count", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.read:
        prepare_process()
        found = discover(given.read).index(Request()).form if given.count else read(given.read)
        print(json.dumps(found), flush=True)
        os._exit(0)
    with tempfile.TemporaryDirectory() as scratch:
        measure(read_jpegs(given.jpegs), Path(scratch))
