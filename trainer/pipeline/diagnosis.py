"""Names the file or record behind an input error, which TensorFlow's message does not."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from trainer import storage
from trainer.datasets import shard_scan
from trainer.datasets.image_set import FileSplit, RecordSplit, Split
from trainer.pipeline import decoding, order, reading

_REMEDY = "Replace or remove it; `resnet-trainer verify` lists all such images."


def fault_in_training(split: Split, stream: order.Stream, steps: int) -> str | None:
    """Reads again what the next `steps` steps of the stream need."""
    if isinstance(split, FileSplit):
        indices = order.file_order(split, stream).take(steps * len(stream.rows))
        return _fault_in_files(split, list(indices.as_numpy_iterator()))
    shards: dict[int, None] = {}
    for lane in order.lanes_of(split, stream):
        epoch, done = divmod(stream.first_step, lane.steps_per_epoch)
        start = done * len(lane.rows) // lane.window * lane.window
        numbers, first, end = lane.pieces(epoch, start)
        ahead = tf.cumsum(end - first, exclusive=True)
        needed = ahead < steps * len(lane.rows) + 2 * lane.window
        shards |= dict.fromkeys(numbers[needed].numpy().tolist())
    return _fault_in_shards(split, shards)


def fault_in_validation(split: Split) -> str | None:
    if isinstance(split, FileSplit):
        return _fault_in_files(split, list(range(split.images)))
    return _fault_in_shards(split, range(len(split.counts)))


def _first_failure(split: Split, items: tf.data.Dataset) -> int | None:
    load = reading.loader(split)
    sizes = items.map(
        lambda item: tf.size(decoding.decode(load(item)["encoded"])), tf.data.AUTOTUNE
    )
    decoded = 0
    try:
        for _ in sizes:
            decoded += 1
    except tf.errors.OpError:
        return decoded
    return None


def _fault_in_files(split: FileSplit, indices: list[int]) -> str | None:
    failure = _first_failure(split, tf.data.Dataset.from_tensor_slices(indices))
    if failure is None:
        return None
    path = storage.join(split.folder, split.names[indices[failure]])
    return f"The image {path} cannot be read. {_REMEDY}"


def _fault_in_shards(split: RecordSplit, shards: Iterable[int]) -> str | None:
    for shard in shards:
        path = storage.join(split.folder, split.names[shard])
        scan = shard_scan.scan_shard(path, split.keys)
        if scan.damage:
            return scan.damage[0]
        if scan.counts[0] != split.counts[shard]:
            return (
                f"{path} holds {scan.counts[0]:,} records, not the {split.counts[shard]:,} "
                "expected. Replace it, or set Input.scan = True to count every shard."
            )
        for label in scan.labels:
            if not 0 <= label < len(split.label_map) or split.label_map[label] < 0:
                return (
                    f"{path} holds the label {label}, which is out of range. "
                    "Check Input.num_classes and Input.label_base."
                )
        failure = _first_failure(split, tf.data.TFRecordDataset(path))
        if failure is not None:
            return f"The image in record {failure + 1:,} of {path} cannot be read. {_REMEDY}"
    return None
