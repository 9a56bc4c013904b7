"""The random choices of augmenting, MixUp and CutMix, which the device carries out.

They are drawn for a whole step at once, so a row gets the same ones on any number of workers.
"""

from __future__ import annotations

import tensorflow as tf

from trainer.config import Input
from trainer.pipeline.augment import policies
from trainer.pipeline.on_device import Batch
from trainer.pipeline.order import Draw, Stream, seed_for


def added_to(
    batches: tf.data.Dataset, stream: Stream, options: Input, size: int, seeded: bool = False
) -> tf.data.Dataset:
    mixes, seeded = options.mixup_alpha or options.cutmix_alpha, seeded or callable(options.augment)
    if not (mixes or seeded or options.has_operations or options.erase_probability):
        return batches

    def of_step(step: tf.Tensor) -> Batch:
        drawn = _mixes(stream, step, options, size) if mixes else {}
        if options.has_operations:
            seed = seed_for(stream.seed, Draw.OPERATIONS, step)
            drawn["ops"], drawn["amounts"] = policies.operations(
                options, stream.batch_size, size, seed
            )
        if chance := options.erase_probability:
            seed = seed_for(stream.seed, Draw.ERASE, step)
            drawn["erased"] = policies.erased(chance, stream.batch_size, size, seed)
        if seeded:
            seed = seed_for(stream.seed, Draw.AUGMENT, step)
            drawn["seed"] = tf.random.stateless_uniform(
                [stream.batch_size, 2], seed, 0, 2**30, tf.int32
            )
        return {key: value[stream.rows.start : stream.rows.stop] for key, value in drawn.items()}

    rows = batches.element_spec["label"].shape[0]
    choices = tf.data.Dataset.counter(stream.first_step).map(of_step).rebatch(rows, True)
    return tf.data.Dataset.zip(batches, choices).map(lambda batch, drawn: batch | drawn)


def _mixes(stream: Stream, step: tf.Tensor, options: Input, size: int) -> Batch:
    """With both MixUp and CutMix, each image gets one of them, by a coin toss."""
    rows = stream.batch_size
    place = tf.random.stateless_uniform([rows, 5], seed_for(stream.seed, Draw.MIX_PLACE, step))
    cutmix_chance = (0.5 if options.mixup_alpha else 1.0) if options.cutmix_alpha else 0.0
    is_cut = place[:, 2] < cutmix_chance

    alpha = tf.where(is_cut, float(options.cutmix_alpha), float(options.mixup_alpha))
    part, rest = (
        _log_gamma(alpha, seed_for(stream.seed, draw, step), uniform)
        for draw, uniform in ((Draw.MIX_SHARE, place[:, 3]), (Draw.MIX_REST, place[:, 4]))
    )
    share = tf.sigmoid(part - rest)  # Beta(alpha, alpha).

    centre = place[:, :2] * size
    reach = tf.where(is_cut, tf.sqrt(share) * size / 2, 0.0)[:, None]
    return {
        "blend": tf.where(is_cut, 0.0, share),
        "patch": tf.concat([centre - reach, centre + reach], 1),
    }


def _log_gamma(alpha: tf.Tensor, seed: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """The logarithm of a draw from Gamma(alpha), which itself underflows if alpha is small."""
    boosted = tf.random.stateless_gamma(alpha.shape, seed, alpha + 1)
    return tf.math.log(boosted) + tf.math.log1p(-uniform) / alpha
