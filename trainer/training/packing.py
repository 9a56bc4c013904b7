"""Joins gradients into a few large tensors for the all-reduce, and parts them again."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

_VALUES_PER_PACK = 8 * 2**20


class Packer:
    def __init__(self, shapes: Sequence[tf.TensorShape], dtype: str, join: bool = True) -> None:
        self._shapes, self._dtype = shapes, dtype
        self._packs: list[list[int]] = []
        self._join, filled = join, _VALUES_PER_PACK
        # Last layers first: without XLA, their pack travels while the others are computed.
        for index in reversed(range(len(shapes))):
            if filled >= _VALUES_PER_PACK:
                self._packs.append([])
                filled = 0
            self._packs[-1].append(index)
            filled += shapes[index].num_elements()

    def pack(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        gradients = [tf.cast(gradient, self._dtype) for gradient in gradients]
        if not self._join:
            return gradients
        return [
            tf.concat([tf.reshape(gradients[i], [-1]) for i in pack], 0) for pack in self._packs
        ]

    def unpack(self, packs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        packs = [tf.cast(pack, tf.float32) for pack in packs]
        if not self._join:
            return packs
        gradients = {}
        for indices, pack in zip(self._packs, packs, strict=True):
            pieces = tf.split(pack, [self._shapes[index].num_elements() for index in indices])
            for index, piece in zip(indices, pieces, strict=True):
                gradients[index] = tf.reshape(piece, self._shapes[index])
        return [gradients[index] for index in range(len(self._shapes))]
