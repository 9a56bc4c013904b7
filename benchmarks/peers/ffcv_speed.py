"""FFCV's training input on the CPU, as one side of a comparison. It resizes by area.

ffcv_speed.py write FOLDER_OF_JPEGS FILE SHORT_SIDE  # With 0, JPEGs as FFCV's own recipe has them.
ffcv_speed.py read FILE
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip
from ffcv.writer import DatasetWriter
from PIL import Image
from turns import serve

IMAGES, BATCH, BATCHES_PER_TURN = 5120, 256, 4
CORES = len(os.sched_getaffinity(0))


def write(folder: str, file: str, short_side: str) -> None:
    pictures = []
    for path in sorted(Path(folder).rglob("*.JPEG"))[:2000]:
        picture = Image.open(path).convert("RGB")
        if 0 < (scale := int(short_side) / min(picture.size)) < 1:
            picture = picture.resize([round(side * scale) for side in picture.size])
        pictures.append(np.array(picture))
    field = RGBImageField("raw") if int(short_side) else RGBImageField("jpg", 500, jpeg_quality=90)
    writer = DatasetWriter(file, {"image": field, "label": IntField()}, num_workers=CORES)
    writer.from_indexed_dataset([(pictures[n % len(pictures)], 0) for n in range(IMAGES)])
    print("{}")


def read(file: str) -> None:
    crops = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    pipelines = {"image": crops, "label": [IntDecoder()]}
    loader = Loader(file, BATCH, CORES, order=OrderOption.RANDOM, pipelines=pipelines)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in itertools.islice(batches, IMAGES // BATCH):  # Brings the file into memory.
        pass

    def turn() -> None:
        for _ in itertools.islice(batches, BATCHES_PER_TURN):
            pass

    serve(turn, BATCH * BATCHES_PER_TURN, {"kB an image": 224 * 224 * 3 / 1000})


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
