"""How much space the prepared data will take, worked out before any of it is written."""

from __future__ import annotations

import numpy as np

from trainer import storage
from trainer.datasets import pictures, samples
from trainer.datasets.formats import decoded
from trainer.datasets.samples import Item
from trainer.datasets.source import Request
from trainer.datasets.split import Catalogue, Split

_RECORD_OVERHEAD_BYTES = 400
_HEADERS_READ = 2000


def for_records(split: Split, short_side: int | None, request: Request) -> float:
    """The source's size, scaled by what conversion does to a few of its images."""
    before = after = 1
    first_part = next(split.parts(), samples.Part(0))
    for _, sample in zip(range(16), first_part.samples(), strict=False):
        if isinstance(sample, samples.Sample):
            try:
                after += len(pictures.for_shard(sample.content, short_side)[0])
                before += len(sample.content)
            except pictures.BadImage:
                continue
    converted = 1.05 * _source_bytes(split, request) * after / before
    return converted + for_unpacking(split, request) + split.images * _RECORD_OVERHEAD_BYTES


def for_unpacking(split: Split, request: Request) -> float:
    return _source_bytes(split, request) if split.unpacked_to_prepare else 0


def for_pixels(listed: Catalogue, short_side: int | None, request: Request) -> float:
    """From the headers of a random sample, which in a small set is every image."""

    def size(item: Item) -> float:
        sample = samples.read_item(item, listed.records)
        contents = [sample.content] if isinstance(sample, samples.Sample) else []
        return decoded.mean_decoded_bytes(contents, short_side)

    chosen = np.random.RandomState(0).permutation(listed.images)[:_HEADERS_READ]
    sizes = request.each("Measuring", size, listed.items(chosen.tolist()))
    return sum(sizes) * listed.images / max(len(sizes), 1)


def _source_bytes(split: Split, request: Request) -> float:
    store = storage.store_for(split.folder)

    def size(name: str) -> int:
        try:
            return store.stat(storage.join(split.folder, name)).size
        except FileNotFoundError:
            return 0

    chosen = split.names[:: len(split.names) // 5000 + 1]
    return sum(request.each("Measuring", size, chosen)) * len(split.names) / max(len(chosen), 1)
