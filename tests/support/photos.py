"""Pictures with a photograph's smooth detail, which unlike noise survives shrinking."""

import io

import numpy as np
from PIL import Image

from tests.support import data


def photo(seed, side=64):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def png(seed, **options):
    return data.encode(photo(seed), "PNG", **options)


def jpeg(seed):
    return data.encode(photo(seed), quality=90)


def smaller(content, share=0.6, quality=70):
    image = Image.open(io.BytesIO(content))
    return data.encode(image.resize([round(side * share) for side in image.size]), quality=quality)


def mask(seed):
    return data.encode(photo(seed).convert("L").point(lambda grey: 255 * (grey > 150)), "PNG")


def cell(seed):
    """A solar cell: one template for all, under faint marks of its own."""
    grey = np.full((96, 96), 170.0)
    grey[:, 28:33] = grey[:, 62:67] = grey[:4] = grey[-4:] = 40
    marks = np.asarray(photo(seed, 96).convert("L")) / 32
    return data.encode(np.uint8(grey + marks), "PNG")
