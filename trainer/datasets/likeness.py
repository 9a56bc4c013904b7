"""Knows a picture by its pixels: exactly, and by a likeness that survives shrinking and saving.

A likeness is 256 bits, each the parity of two random projections of the picture's coarse spectrum.
The signs of single coefficients, as in pHash, would draw its outline, and take pictures that share
a template, such as solar cells, for copies.
"""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.datasets import pictures, viewer

_THUMBNAIL, _FREQUENCIES, _BITS = 64, 16, 256
_SEARCHES, _NEIGHBOURS = 24, 12
# Copies differ in a few bits. Unrelated pictures differ in half of them, give or take eight.
_MOST_BITS_APART, _DEVIATIONS = 52, 4.5
# Pictures that only share a template are seldom as near as this.
_NEARLY_EQUAL, _WIDEST_STRIDE = 14, 12


class Identity(NamedTuple):
    pixels: int = 0
    likeness: np.ndarray = np.zeros(_BITS // 64, "<u8")
    """It is zero for a picture of one colour."""
    is_flat: bool = False


def identify(content: bytes) -> Identity:
    with pictures.open_image(content) as image:
        turn, deep = viewer.exif_transpose_method(image), viewer.deep_samples(content)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colours = image.convert("RGB")
    grey = colours.convert("F") if deep is None else Image.fromarray(deep.mean(2).astype("f"))
    digest = hashlib.sha256(repr((colours.size, turn and int(turn))).encode())
    digest.update(colours.tobytes() if deep is None else deep.astype("<f8").tobytes())
    if alpha and alpha.getextrema() != (255, 255):
        digest.update(alpha.tobytes())
        opacity = np.asarray(alpha) / np.float32(255)
        grey = Image.fromarray(opacity * np.asarray(grey) + (1 - opacity) * viewer.GREY)
    small = grey.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR)
    upright = np.nan_to_num(np.asarray(small if turn is None else small.transpose(turn)))
    pixels = int.from_bytes(digest.digest()[:8])
    return Identity(pixels, _likeness(upright.astype(np.float64)), _is_flat(grey))


def _is_flat(grey: Image.Image) -> bool:
    """Nearly all of a mask's pixels have a few values, and the value of the next pixel."""
    sample = np.asarray(
        grey.resize((min(grey.width, 256), min(grey.height, _THUMBNAIL)), Image.Resampling.NEAREST)
    )
    if np.sum(sample[:, 1:] == sample[:, :-1]) < 0.7 * sample[:, 1:].size:
        return False
    return np.sort(np.unique(sample, return_counts=True)[1])[-32:].sum() > 0.9 * sample.size


def _likeness(thumbnail: np.ndarray) -> np.ndarray:
    if np.ptp(thumbnail) <= 1e-3 * np.abs(thumbnail).max():
        return Identity().likeness
    cosines, weights, projections = _basis()
    # Fine detail counts as much as coarse, and a few strong features do not drown the rest.
    spectrum = (cosines @ thumbnail @ cosines.T * weights).ravel()
    signs = projections @ (np.sign(spectrum) * np.abs(spectrum) ** 0.6).astype(np.float32) > 0
    return np.packbits(signs[:_BITS] ^ signs[_BITS:]).view("<u8")


@functools.cache
def _basis() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stored runs depend on these. RandomState gives the same numbers in every NumPy release."""
    frequencies, places = np.arange(_FREQUENCIES), (np.arange(_THUMBNAIL) + 0.5) / _THUMBNAIL
    projections = np.random.RandomState(0).standard_normal((2 * _BITS, _FREQUENCIES**2))
    cosines = np.cos(np.pi * np.outer(frequencies, places))
    return cosines, np.hypot(frequencies, frequencies[:, None]), projections.astype(np.float32)


def alike_pairs(likenesses: np.ndarray) -> np.ndarray:
    """Pairs of row numbers, of pictures that are far more like each other than like the rest.

    Sorted by a random choice of their bits, copies come to lie near each other, so no picture is
    compared with more than a few hundred others. The order of the rows plays no part.
    """
    known = np.flatnonzero(likenesses.any(1))
    codes, firsts, own = np.unique(likenesses[known], True, True, axis=0)
    count, random, found = len(codes), np.random.RandomState(0), []
    reach = min(_NEIGHBOURS, count // 2)
    # How many bits part a picture from its nearer neighbours. It is few where many look alike.
    # Its nearest may all be its copies, so nearly equal pictures go by those a stride further off.
    usual, further = np.full((2, count), _BITS // 2)
    steps, stride = np.arange(1, reach + 1), int(np.clip(count // 35, 1, _WIDEST_STRIDE))
    for search in range(_SEARCHES if reach > 1 else 0):
        words, bits = np.divmod(random.permutation(_BITS)[:32], 64)
        keys = np.zeros(count, np.uint64)
        for word, bit in zip(words, bits.astype(np.uint64), strict=True):
            keys = keys << 1 | codes[:, word] >> bit & 1
        order = np.argsort(keys, kind="stable")
        apart = _bits_apart(codes[order], steps)
        usual[order] = np.minimum(usual[order], np.sort(apart, 0)[reach // 2])
        if search % 4 == 0:
            wide = _bits_apart(codes[order], steps * stride)
            further[order] = np.minimum(further[order], np.sort(wide, 0)[reach // 2])
        nearest, least = apart[:reach].argmin(0) + 1, apart[:reach].min(0)
        near = np.flatnonzero(least <= _MOST_BITS_APART)
        found.append(np.stack([order[near], order[(near + nearest[near]) % count], least[near]], 1))
        found = [_standing_out(np.concatenate(found), usual, further)]
    same = np.stack([own.ravel(), own.ravel(), np.zeros(len(known), int)], 1)
    is_telling = further[same[:, 0]] > _DEVIATIONS**2
    twins = np.stack([known, known[firsts][own.ravel()]], 1)[is_telling]
    return np.concatenate([twins, *(known[firsts][pairs[:, :2]] for pairs in found)])


def _bits_apart(codes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How many bits part each row from the one each step ahead, and then from each one behind."""
    ahead = [np.bitwise_count(codes ^ np.roll(codes, -step, 0)).sum(1, np.int16) for step in steps]
    return np.array([*ahead, *map(np.roll, ahead, steps)])


def _standing_out(pairs: np.ndarray, usual: np.ndarray, further: np.ndarray) -> np.ndarray:
    """Keeps the pairs that are too near for chance, as the count of differing bits is binomial."""
    ends, bits = pairs[:, :2], pairs[:, 2]
    expected = usual[ends].min(1)
    expected = np.maximum(expected, further[ends].min(1) * (bits <= _NEARLY_EQUAL))
    return np.unique(pairs[bits < expected - _DEVIATIONS * np.sqrt(expected)], axis=0)
