"""The layout of decoded data: files of RGB pixels, and an index for each split.

docs/formats.md describes the format.
"""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

SEGMENT_PIXELS = 32
"""Each row is padded to a multiple of this, so that a crop is a list of whole segments."""
SEGMENT_BYTES = 3 * SEGMENT_PIXELS


def segments_in(width: Any) -> Any:
    """Returns the segments in a row of this width, which is a number, an array or a tensor."""
    return (width + (SEGMENT_PIXELS - 1)) // SEGMENT_PIXELS


def stored_bytes(width: int, height: int) -> int:
    return height * segments_in(width) * SEGMENT_BYTES


def to_stored(picture: Image.Image) -> bytes:
    return picture.tobytes("raw", "RGB", segments_in(picture.width) * SEGMENT_BYTES, 1)


def to_ppm(stored: bytes, height: int, width: int) -> bytes:
    """Wraps stored pixels as an image file, which is what `verify` and `prepare` read."""
    rows = np.frombuffer(stored, np.uint8).reshape(height, -1)
    return b"P6 %d %d 255\n" % (width, height) + rows[:, : 3 * width].tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class PixelIndex:
    """The index of a decoded split, with one entry for each image in stored order."""

    shapes: np.ndarray
    """The height and width of each image."""
    labels: np.ndarray
    box_counts: np.ndarray
    boxes: np.ndarray
    """The boxes of all the images, as rows of ymin, xmin, ymax and xmax in fractions."""
    names: np.ndarray
    """The bytes of the file names, each followed by a zero."""

    @classmethod
    def for_image(
        cls, shape: tuple[int, int], label: int, boxes: Sequence[Sequence[float]], name: bytes
    ) -> PixelIndex:
        return cls(
            np.array([shape], "<i4"),
            np.array([label], "<i4"),
            np.array([len(boxes)], "<i4"),
            # Some annotations reach past the edge.
            np.clip(np.array(boxes, "<f4").reshape(-1, 4), 0, 1),
            np.frombuffer(name.replace(b"\0", b"") + b"\0", np.uint8),
        )

    @classmethod
    def joined(cls, parts: Sequence[PixelIndex]) -> PixelIndex:
        empty = {key: array[:0] for key, array in vars(cls.for_image((0, 0), 0, [], b"")).items()}
        return cls(
            **{
                key: np.concatenate([nothing, *(getattr(part, key) for part in parts)])
                for key, nothing in empty.items()
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> PixelIndex:
        return cls(**np.load(io.BytesIO(content)))

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **vars(self))
        return content.getvalue()

    def keep(self, kept: np.ndarray) -> PixelIndex:
        lengths = np.diff(np.flatnonzero(self.names == 0), prepend=-1)
        boxes, names = np.repeat(kept, self.box_counts), np.repeat(kept, lengths)
        each = self.shapes[kept], self.labels[kept], self.box_counts[kept]
        return PixelIndex(*each, self.boxes[boxes], self.names[names])

    @property
    def segments(self) -> np.ndarray:
        """The number of segments that each image takes."""
        return self.shapes[:, 0].astype(np.int64) * segments_in(self.shapes[:, 1])
