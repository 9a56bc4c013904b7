"""The pictures that a caller hands over: paths, encoded bytes, Pillow images and arrays."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.samples import unreadable
from trainer.errors import UsageError

_CHANNELS = (1, 3, 4)


def images_at(path: str) -> list[str]:
    absolute = storage.absolute(path)
    store = storage.store_for(absolute)
    if store.is_dir(absolute):
        if names := sorted(filter(listing.is_image, listing.walk(absolute))):
            return [storage.join(path, name) for name in names]
        raise UsageError(f"There is no image in or below {path}. Name image files or their folder.")
    if not store.exists(absolute):
        raise UsageError(f"There is no file or folder {path}. Check the path.")
    return [path]


def one_by_one(images: Any, upright: bool) -> Iterator[str | bytes]:
    """Yields a path or a file's content for each picture, so that all are then read alike."""
    if isinstance(images, str | os.PathLike):
        yield from images_at(os.fspath(images))
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif isinstance(images, Image.Image):
        try:
            yield _encoded(ImageOps.exif_transpose(images) if upright else images)
        except OSError as error:  # Pillow reads a file only when its pixels are needed.
            name = getattr(images, "filename", "") or "that Pillow opened"
            raise UsageError(f"{unreadable(name, error)} Leave it out.") from None
    elif hasattr(images, "__array__") and np.asarray(images).dtype.kind not in "OSU":
        yield from map(_encoded, _from_array(np.asarray(images)))
    elif isinstance(images, Iterable) and not hasattr(images, "read"):
        for one in images:
            yield from one_by_one(one, upright)
    else:
        raise UsageError(
            f"A {type(images).__name__} is no picture. Give paths, bytes, Pillow images or arrays."
        )


def _encoded(image: Image.Image) -> bytes:
    """TIFF holds every one of Pillow's modes without loss."""
    image = image.convert("RGBA") if image.has_transparency_data else image.copy()
    image.info = {}
    image.save(content := io.BytesIO(), "TIFF")
    return content.getvalue()


def _from_array(array: np.ndarray) -> Iterator[Image.Image]:
    shape = array.shape
    batch = array[None, ..., None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    is_clear = batch.ndim == 4 and batch.shape[3] in _CHANNELS and batch.shape[1] not in _CHANNELS
    if not (is_clear and all(batch.shape[1:])):
        raise UsageError(
            f"An array of shape {shape} is not clearly a picture. Give (height, width, 3), "
            "(images, height, width, 3), or (height, width) for grey."
        )
    for pixels in batch:
        is_whole = np.array_equal(pixels, np.clip(pixels.astype(float).round(), 0, 255))
        if pixels.dtype != np.uint8 and not (is_whole and pixels.max() > 1):
            raise UsageError(
                f"In an array of {pixels.dtype} from {pixels.min():g} to {pixels.max():g}, it is "
                "not clear what is black and what is white. Give RGB as uint8, from 0 to 255."
            )
        yield Image.fromarray(pixels.astype(np.uint8)[..., 0 if batch.shape[3] == 1 else slice(4)])
