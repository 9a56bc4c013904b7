"""Checks and converts single images with Pillow, to the same pixels as the pipeline decodes.

Transparency is dropped, and EXIF orientation is ignored unless asked for, as in published results.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 100_000_000
_MAX_JPEG_SIDE = 65_500
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels"
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")


class BadImage(ValueError):
    """Says why, in a clause."""


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(40)
    file.seek(0)
    return head


@contextmanager
def _opened(content: bytes | IO[bytes]) -> Iterator[Image.Image]:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    head = _head(file)
    if head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and b"avif" not in head:
        raise BadImage("it is HEIC, which nothing here can read; convert it to JPEG")
    try:
        with warnings.catch_warnings(action="ignore"):  # Broken EXIF is common, and harmless.
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise BadImage("it is not an image of a known format" if head else "it is empty") from None
    except BadImage:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"it is damaged ({error})") from None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits rather than scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def decode(content: bytes, in_place: bool = False) -> Image.Image:
    """With `in_place`, also refuses what only Pillow can read and the pipeline cannot."""
    with _opened(content) as image:
        if in_place and (kind := _beyond_tensorflow(image, content)):
            raise BadImage(f"it is {kind}, which `resnet-trainer prepare` must convert first")
        return _rgb(image)


def inspect(file: IO[bytes]) -> tuple[bool, str | None]:
    """From the header: whether it is not stored upright, and what it is if only Pillow reads it."""
    head = _head(file)
    with _opened(file) as image:
        return _is_sideways(image), _beyond_tensorflow(image, head)


def _is_sideways(image: Image.Image) -> bool:
    return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def turned_upright(content: bytes) -> bytes:
    """An image that needs no turning keeps its bytes."""
    with _opened(content) as image:
        if not _is_sideways(image):
            return content
        turned = io.BytesIO()
        _rgb(ImageOps.exif_transpose(image) or image).save(turned, "PPM")
        return turned.getvalue()


def _beyond_tensorflow(image: Image.Image, content: bytes) -> str | None:
    if image.format == "WEBP" and getattr(image, "is_animated", False):
        return "an animated WebP"
    if image.format == "BMP" and (content[28] not in (8, 24, 32) or content[30] in (1, 2)):
        return "a compressed or low-colour BMP"
    # TensorFlow takes every pixel for blue, green and red bytes.
    masked = image.format == "BMP" and content[14] > 12 and content[30] in (3, 6)
    if masked and image.tile[0][3][0] not in ("BGR", "BGRX", "BGRA"):  # type: ignore[attr-defined]
        return "a BMP with channel masks"
    if image.format == "GIF":
        if "transparency" in image.info:
            return "a GIF with transparency"
        if image.tile[0][1] != (0, 0, *image.size):  # type: ignore[attr-defined]
            return "a GIF whose first frame does not fill it"
    return f"a {image.format} file" if image.format in ("TIFF", "PPM", "AVIF") else None


def _shrunk(size: tuple[int, int], short_side: int | None) -> tuple[int, int]:
    if not short_side or min(size) <= short_side:
        return size
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _at_size(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if size == image.size:
        return _rgb(image)
    image.draft(None, size)
    return _rgb(image).resize(size, Image.Resampling.LANCZOS)


def size_of(content: bytes, short_side: int | None = None) -> tuple[int, int]:
    """The width and height, from the header alone."""
    with _opened(content) as image:
        return _shrunk(image.size, short_side)


def decode_shrunk(content: bytes, short_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """The pixels to store, and the original's width and height."""
    with _opened(content) as image:
        original = image.size
        return _at_size(image, _shrunk(original, short_side)), original


def for_shard(
    content: bytes, short_side: int | None
) -> tuple[bytes, tuple[int, int], tuple[int, int]]:
    """The bytes to store, their width and height, and the original's. A good JPEG is kept."""
    with _opened(content) as image:
        original, size = image.size, _shrunk(image.size, short_side)
        if size == original and image.format == "JPEG" and image.mode in ("RGB", "L"):
            if not _is_one_whole_scan(image, content):
                image.load()
            return content, size, original
        converted, encoded = _at_size(image, size), io.BytesIO()
        if max(size) > _MAX_JPEG_SIDE:
            converted.save(encoded, "PNG")
        elif size != original:
            converted.save(encoded, "JPEG", quality=90)
        else:
            converted.save(encoded, "JPEG", quality=95, subsampling=0)
        return encoded.getvalue(), size, original


def _is_one_whole_scan(image: Image.Image, content: bytes) -> bool:
    """Whether the first marker after the header ends the image. Much faster than decoding."""
    marker = _MARKER_IN_SCAN.search(content, image.fp.tell())  # type: ignore[attr-defined]
    return marker is not None and marker[0] == b"\xff\xd9"
