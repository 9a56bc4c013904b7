"""Names the file or record behind an input error, which TensorFlow's message does not."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from trainer.datasets import pictures, samples
from trainer.datasets.image_set import DecodedSplit, FileSplit, Split
from trainer.pipeline import decoding, order


def fault_in_training(split: Split, stream: order.Stream, steps: int) -> str | None:
    """Reads again what the next `steps` steps of the stream need."""
    if isinstance(split, DecodedSplit):
        return split.change()
    if isinstance(split, FileSplit):
        indices = order.file_order(split, stream).take(steps * len(stream.rows))
        items = samples.items_of(split, list(indices.as_numpy_iterator()))
        parts = [samples.Part(len(items), items)]
    else:
        parts, shards = [], list(samples.parts_of(split))
        for lane in order.lanes_of(split, stream):
            epoch, done = divmod(stream.first_step, lane.steps_per_epoch)
            numbers, first, end = lane.pieces(epoch, done * lane.width // lane.window * lane.window)
            needed = tf.cumsum(end - first, exclusive=True) < steps * lane.width + 2 * lane.window
            parts += [shards[number] for number in numbers[needed].numpy()]
    return _first_fault(parts, "Replace or remove it, or set Input.skip_damaged = True.")


def fault_in_validation(split: Split) -> str | None:
    if isinstance(split, DecodedSplit):
        return split.change()
    remedy = "Replace or remove it: a validation image is never skipped."
    return _first_fault(samples.parts_of(split), remedy)


def _first_fault(parts: Iterable[samples.Part], remedy: str) -> str | None:
    for sample in (sample for part in parts for sample in part.samples()):
        if isinstance(sample, samples.Fault):
            return f"{sample} `resnet-trainer verify` lists all such faults."
        if reason := why_undecodable(sample.content):
            fault = samples.unreadable(sample.place, reason)
            return f"{fault} {remedy} `resnet-trainer verify` lists all such images."
    return None


@tf.function(input_signature=[tf.TensorSpec([], tf.string)])
def _decode(content: tf.Tensor) -> tf.Tensor:
    return decoding.decode(content)


def why_undecodable(content: bytes) -> str | None:
    try:
        with tf.device("CPU:0"):
            _decode(content)
    except tf.errors.OpError:
        try:
            pictures.decode(content, in_place=True)
        except pictures.BadImage as error:
            return str(error)
        return "TensorFlow's decoder rejects it"
    return None
