"""A grid of pictures with their labels, so that a person sees at once whether they fit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from trainer.datasets.labels.classes import readable_name
from trainer.errors import printable

_COLUMNS = 8
_TILE = 128
_CAPTION = 20
_GAP = 4


def draw(labelled: Sequence[tuple[Image.Image, str]], title: str = "") -> Image.Image:
    top = _CAPTION + _GAP if title else 0
    rows = math.ceil(len(labelled) / _COLUMNS)
    size = (_COLUMNS * (_TILE + _GAP) + _GAP, top + rows * (_TILE + _CAPTION + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    pen.text((_GAP, _GAP), title, fill="black", font=ImageFont.load_default(16))
    for place, (picture, name) in enumerate(labelled):
        row, column = divmod(place, _COLUMNS)
        x, y = _GAP + column * (_TILE + _GAP), top + _GAP + row * (_TILE + _CAPTION + _GAP)
        sheet.paste(ImageOps.fit(picture, (_TILE, _TILE)), (x, y))
        caption = printable(readable_name(name))[:100]
        while pen.textlength(caption, font=font) > _TILE:
            caption = caption[:-2] + "…"
        pen.text((x, y + _TILE + 2), caption, fill="black", font=font)
    return sheet
