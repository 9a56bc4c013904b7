"""A sheet of some of a split's pictures, as the network sees them."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf
from PIL import Image

from trainer.config import Input
from trainer.datasets import contact_sheet
from trainer.datasets.split import Split
from trainer.pipeline.readers import create_reader
from trainer.pipeline.transforms import evaluation_crop
from trainer.storage import outputs

SHOWN = 32


def draw(
    path: str, title: str, captions: Mapping[int, list[str]], split: Split, options: Input
) -> None:
    """`captions` has the lines under each picture, by its number in the split."""
    reader, files, tiles = create_reader(split), list(split.file_names()), []
    with tf.device("CPU:0"):
        open_image = reader.opener()
        cropped = tf.function(
            lambda item: evaluation_crop(open_image(item)[0], options), autograph=False
        )
        for number, lines in captions.items():
            [item] = reader.in_order(number, number + 1)
            file = files[number].rpartition("/")[2]
            tiles.append((Image.fromarray(cropped(item).numpy()), [*lines, file]))
    outputs.write_picture(path, contact_sheet.captioned(tiles, title))
