"""Data sets made by repeating a few JPEGs."""

import io
import random
import shutil
from pathlib import Path

from PIL import Image, ImageOps

from trainer.datasets.formats.tfrecords import RecordSplit
from trainer.datasets.prepare.convert import Options, prepare
from trainer.datasets.tfrecord import CLASSIC_KEYS, frame, serialise_example
from trainer.monitor import Monitor

# More records than either side's shuffle buffer holds, so that both keep reading.
SHARDS, RECORDS_PER_SHARD, CLASSES = 16, 800, 10
DECODED_IMAGES = 5120  # 2 to 3 GB, which no CPU's caches hold.


def read_jpegs(folder: Path) -> list[bytes]:
    jpegs = [path.read_bytes() for path in sorted(folder.rglob("*.JPEG"))[:2000]]
    if not jpegs:
        raise SystemExit(f"There is no *.JPEG in or below {folder}.")
    return jpegs


def mirrored(jpegs: list[bytes]) -> list[bytes]:
    """Validation images. Training would leave out its copies of any that it has too."""
    files = [io.BytesIO() for _ in jpegs[:CLASSES]]
    for jpeg, file in zip(jpegs, files, strict=False):
        ImageOps.mirror(Image.open(io.BytesIO(jpeg))).save(file, "JPEG")
    return [file.getvalue() for file in files]


def _records(jpegs: list[bytes]) -> list[bytes]:
    image, label = CLASSIC_KEYS.image, CLASSIC_KEYS.label
    return [
        frame(serialise_example({image: [jpeg], label: [1 + number % CLASSES]}))
        for number, jpeg in enumerate(jpegs)
    ]


def write_shards(jpegs: list[bytes], folder: Path) -> RecordSplit:
    records, split = _records(jpegs), split_in(folder)
    folder.mkdir(exist_ok=True)
    for name in split.names:
        chosen = random.Random(name).choices(records, k=RECORDS_PER_SHARD)
        (folder / name).write_bytes(b"".join(chosen))
    (folder / "validation-00000-of-00001").write_bytes(b"".join(_records(mirrored(jpegs))))
    return split


def write_folders(
    jpegs: list[bytes], folder: Path, images: int = SHARDS * RECORDS_PER_SHARD
) -> Path:
    for split, pictures, count in (("train", jpegs, images), ("val", mirrored(jpegs), CLASSES)):
        for number in range(count):
            # A picture keeps its class each time that it is repeated.
            index = number % len(pictures)
            path = folder / split / f"class{index % CLASSES}" / f"{number}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pictures[index])
    return folder


def write_decoded(
    jpegs: list[bytes], folder: Path, short_side: int | None, images: int = DECODED_IMAGES
) -> Path:
    if folder.exists():
        return folder
    source = write_folders(jpegs, folder.with_suffix(".source"), images)
    prepare(str(source), str(folder), Options(short_side=short_side, decoded=True), Monitor())
    shutil.rmtree(source)
    return folder


def split_in(folder: Path) -> RecordSplit:
    names = [f"train-{shard:05}-of-{SHARDS:05}" for shard in range(SHARDS)]
    labels = list(range(-1, CLASSES))
    return RecordSplit(str(folder), names, [RECORDS_PER_SHARD] * SHARDS, CLASSIC_KEYS, labels)
