"""Shows what decided a class, by occlusion: how much the class loses when each part is covered.

That asks nothing of the network but its logits, so it serves every architecture.
"""

from __future__ import annotations

import io
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import uniform_filter
from scipy.special import logsumexp

from trainer import storage
from trainer.config import Input
from trainer.datasets import pictures
from trainer.datasets.labels.classes import fold_case, readable_name
from trainer.errors import UsageError
from trainer.storage import outputs

_CELLS = 8
"""The picture is a grid of so many cells a side. Each in turn is covered with its neighbours."""
_LEAST_PEAK = 0.1
"""A smaller loss of log-odds is drawn dimly, so that noise does not look like a finding."""
_SHORTEST, _LONGEST = 224, 1024
_NAME_BYTES, _CLASS_BYTES = 180, 60


class HeatMaps:
    """Draws the maps of some files into a folder, in the same subfolders as they lie in."""

    def __init__(self, folder: str, files: Sequence[str]) -> None:
        self.folder = storage.absolute(folder)
        store = storage.store_for(self.folder)
        if store.entries(self.folder) if store.is_dir(self.folder) else store.exists(self.folder):
            raise UsageError(f"{self.folder} is not an empty folder. Give --heat_maps a new one.")
        storage.check_writable(storage.join(self.folder, "map.png"))
        parents = [storage.absolute(file).split("/")[:-1] for file in files]
        alike = (len(set(level)) == 1 for level in zip(*parents, strict=False))
        self._shared = sum(itertools.takewhile(bool, alike))
        self._taken: set[str] = set()

    def write(
        self, file: str, classes: Sequence[str], grids: np.ndarray, options: Input
    ) -> dict[str, str]:
        """Returns the path of each class's map."""
        content = storage.read_bytes(storage.absolute(file))
        picture = pictures.decode(content, pictures.resolve_reading(options)).convert("RGB")
        if not self._taken:
            outputs.mark_folder(self.folder)
        paths = {name: self._new_path(file, name) for name in classes}
        for path, grid in zip(paths.values(), grids, strict=True):
            _draw(picture, grid, options).save(drawn := io.BytesIO(), "PNG")
            storage.store_for(path).write(path, drawn.getvalue())
        return paths

    def _new_path(self, file: str, class_name: str) -> str:
        *folders, name = storage.absolute(file).split("/")[self._shared :]
        word = re.sub(r"[^\w-]+", "_", readable_name(class_name))
        stem = f"{_cut(posixpath.splitext(name)[0], _NAME_BYTES)}.{_cut(word, _CLASS_BYTES)}"
        base = storage.join(self.folder, *(f for f in folders if f not in ("", "..")), stem)
        paths = (f"{base}{f'.{n}' * (n > 1)}.png" for n in itertools.count(1))
        path = next(one for one in paths if fold_case(one) not in self._taken)
        self._taken.add(fold_case(path))
        return path


def _cut(name: str, size: int) -> str:
    return os.fsencode(name)[:size].decode(errors="ignore")


def occlusion(
    logits_of: Callable[[np.ndarray], np.ndarray],
    pixels: np.ndarray,
    outputs: Sequence[int],
    options: Input,
) -> np.ndarray:
    """For each output, a grid of the log-odds that it loses while a cell is covered."""
    edges = np.linspace(0, len(pixels), _CELLS + 1).round().astype(int)
    spans = [slice(edges[max(n - 1, 0)], edges[min(n + 2, _CELLS)]) for n in range(_CELLS)]
    views = np.repeat(pixels[None], 1 + _CELLS**2, 0)
    # Grey on a dark or a bright picture would be a new object, to which the network responds.
    filling = pixels.mean((0, 1)).round()
    for view, (down, across) in zip(views[1:], itertools.product(spans, repeat=2), strict=True):
        view[down, across] = filling
    # Small batches keep a large network's activations within a laptop's memory.
    logits = np.concatenate([logits_of(part) for part in np.array_split(views, 5)])
    # A probability near 1 hardly moves, where its log-odds do.
    odds = logits[:, outputs]
    if not options.multi_label:
        odds -= np.stack([logsumexp(np.delete(logits, one, 1), 1) for one in outputs], 1)
    lost = (odds[0] - odds[1:]).T.reshape(-1, _CELLS, _CELLS)
    # A cell gets its share of each cover over it, so the peak lies where the costly ones overlap.
    return uniform_filter(lost, (1, 3, 3), mode="constant")


def _draw(picture: Image.Image, grid: np.ndarray, options: Input) -> Image.Image:
    """Lays the grid over the part of the picture that the network saw, and frames that part."""
    scale = np.clip(max(picture.size), _SHORTEST, _LONGEST) / max(picture.size)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    square = max(round(min(width, height) * options.eval_crop_fraction), 1)
    seen = (width, height) if options.eval_transform == "whole" else (square, square)
    heat = Image.fromarray(grid.astype(np.float32)).resize(seen, Image.Resampling.BICUBIC)
    shares = np.maximum(np.asarray(heat), 0) / max(np.asarray(heat).max(), _LEAST_PEAK)
    colours = Image.new("RGB", picture.size)
    left, top = (width - seen[0]) // 2, (height - seen[1]) // 2
    inferno = matplotlib.colormaps["inferno"](shares, bytes=True)[..., :3]
    colours.paste(Image.fromarray(inferno), (left, top))
    if seen != picture.size:
        frame = left, top, left + seen[0] - 1, top + seen[1] - 1
        ImageDraw.Draw(colours).rectangle(frame, outline="grey")
    return Image.blend(picture, colours, 0.6)
