"""Checks and converts single images with Pillow. `viewer` says what a file shows."""

from __future__ import annotations

import importlib.util
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from trainer.config import Input
from trainer.datasets import viewer
from trainer.datasets.viewer import Reading

MAX_PIXELS = 100_000_000
NEEDS_HEIC = "HEIC needs a decoder; install it with pip install 'resnet-trainer[heic]'"
AS_STORED = Reading()
_MAX_JPEG_SIDE = 65_500
_OUTLIERS = 0.001
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels"
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"]
_FORMATS += ["HEIF"] if importlib.util.find_spec("pillow_heif") else []


class BadImage(ValueError):
    """An image cannot be read. The message is a clause that says why."""


def _read_head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(40)
    file.seek(0)
    return head


@contextmanager
def open_image(content: bytes | IO[bytes]) -> Iterator[Image.Image]:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    head = _read_head(file)
    is_heic = head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and b"avif" not in head
    if is_heic and "HEIF" not in _FORMATS:
        raise BadImage(NEEDS_HEIC)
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
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise BadImage(f"it is damaged ({error})") from None


def resolve_reading(options: Input, is_imagenet: bool = False) -> Reading:
    """Turns the pixel settings into a `Reading`.

    `auto` means what a viewer shows, except for ImageNet, whose published results use the pixels as
    they are stored.
    """
    return Reading(
        upright=not is_imagenet if options.upright == "auto" else options.upright,
        over_grey=options.transparency == "grey"
        or (options.transparency == "auto" and not is_imagenet),
        sample_range=None
        if options.sample_range == "auto" and is_imagenet
        else options.sample_range,
        shrink_to=None if options.shrink_to == "auto" else options.shrink_to,
    )


class Traits(NamedTuple):
    """The facts about a file that decide whether TensorFlow's decoder gives the right pixels."""

    short_side: int = 0
    """The shorter side in pixels, or 0 if the file cannot be read."""
    is_jpeg_or_png: bool = True
    is_turned: bool = False
    is_transparent: bool = False
    sample_range: tuple[float, float] | None = None
    """The least and the greatest sample, if the picture has more than 8 bits."""
    is_float: bool = False
    needs_heic: bool = False
    usual_range: tuple[float, float] | None = None
    """The same as `sample_range`, without the few most extreme samples."""
    is_flat: bool = False
    """Whether a loose file is made of a few flat colours, as a mask is."""
    digest: int = 0
    """That of a loose file's pixels."""

    def changes_with(self, reading: Reading) -> bool:
        """Whether this reading gives other pixels than those that are stored."""
        return bool(
            (self.is_turned and reading.upright)
            or (self.is_transparent and reading.over_grey)
            or (self.sample_range and reading.sample_range)
            or (reading.shrink_to and self.short_side > 2 * reading.shrink_to)
        )

    def need_converting(self, reading: Reading) -> bool:
        return not self.is_jpeg_or_png or self.changes_with(reading)


def inspect_picture(file: IO[bytes]) -> Traits:
    """Finds a file's traits. For a JPEG, it reads only the header."""
    try:
        with open_image(file) as image:
            is_jpeg = image.format in ("JPEG", "MPO")
            is_turned = viewer.exif_transpose_method(image) is not None
            traits = Traits(min(image.size), is_jpeg or image.format == "PNG", is_turned)
            if image.has_transparency_data:
                alpha = np.asarray(image.convert("RGBA").getchannel("A"))
                traits = traits._replace(is_transparent=bool(alpha.min() < 255))
            file.seek(0)
            if not is_jpeg and (samples := viewer.deep_samples(file.read())) is not None:
                finite = samples[np.isfinite(samples)].astype(np.float64)
                shares = [0, 1, _OUTLIERS + 2 / samples.size, 1 - _OUTLIERS - 2 / samples.size]
                low, high, *usual = np.quantile(
                    finite if finite.size else [0], np.clip(shares, 0, 1), method="nearest"
                ).tolist()
                traits = traits._replace(
                    sample_range=(low, high),
                    usual_range=(min(usual), max(usual)),
                    is_float=samples.dtype.kind == "f",
                )
            return traits
    except BadImage as error:
        return Traits(needs_heic=str(error) == NEEDS_HEIC)


def decode(content: bytes, reading: Reading = AS_STORED) -> Image.Image:
    with open_image(content):
        return viewer.shown(content, reading)


def converted(content: bytes, reading: Reading) -> bytes:
    """Encodes what the file shows as a plain PNG, or as a JPEG if it has been shrunk."""
    image, encoded = decode(content, reading), io.BytesIO()
    if min(image.size) < min(picture_size(content)) and max(image.size) <= _MAX_JPEG_SIDE:
        image.save(encoded, "JPEG", quality=95, subsampling=0)
    else:
        image.save(encoded, "PNG", compress_level=1, transparency=None, icc_profile=None)
    return encoded.getvalue()


def converted_if_whole(content: bytes, reading: Reading) -> bytes:
    """A damaged file stays as it is, and whatever decodes it reports it."""
    try:
        return converted(content, reading)
    except BadImage:
        return content


def as_shown(content: bytes, reading: Reading) -> bytes:
    """Returns a file whose stored pixels are what `content` shows, which is usually `content`."""
    if reading == AS_STORED or not inspect_picture(io.BytesIO(content)).changes_with(reading):
        return content
    decode(content, reading).save(raw := io.BytesIO(), "PPM")
    return raw.getvalue()


def _to_rgb(image: Image.Image) -> Image.Image:
    return viewer.as_8_bits(image).convert("RGB")


def _limit_short_side(size: tuple[int, int], short_side: int | None) -> tuple[int, int]:
    if not short_side or min(size) <= short_side:
        return size
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if size == image.size:
        return _to_rgb(image)
    image.draft(None, size)
    return _to_rgb(image).resize(size, Image.Resampling.LANCZOS)


def picture_size(content: bytes, short_side: int | None = None) -> tuple[int, int]:
    """Returns the width and height after shrinking, reading only the header."""
    with open_image(content) as image:
        return _limit_short_side(image.size, short_side)


def decode_shrunk(content: bytes, short_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the pixels to store, and the original's width and height."""
    with open_image(content) as image:
        original = image.size
        return _resize(image, _limit_short_side(original, short_side)), original


def for_shard(
    content: bytes, short_side: int | None
) -> tuple[bytes, tuple[int, int], tuple[int, int]]:
    """Returns the bytes to store, their size in pixels, and the original's.

    A sound JPEG that needs no shrinking is kept as it is.
    """
    with open_image(content) as image:
        original, size = image.size, _limit_short_side(image.size, short_side)
        if size == original and image.format == "JPEG" and image.mode in ("RGB", "L"):
            if not _is_one_whole_scan(image, content):
                image.load()
            return content, size, original
        converted, encoded = _resize(image, size), io.BytesIO()
        if max(size) > _MAX_JPEG_SIDE:
            converted.save(encoded, "PNG")
        elif size != original:
            converted.save(encoded, "JPEG", quality=90)
        else:
            converted.save(encoded, "JPEG", quality=95, subsampling=0)
        return encoded.getvalue(), size, original


def _is_one_whole_scan(image: Image.Image, content: bytes) -> bool:
    """Whether the first marker after the header ends the image. This is cheaper than decoding."""
    marker = _MARKER_IN_SCAN.search(content, image.fp.tell())  # type: ignore[attr-defined]
    return marker is not None and marker[0] == b"\xff\xd9"
