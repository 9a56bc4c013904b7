"""Each augmentation operation in Pillow and in ours, to compare them."""

import numpy as np
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from trainer.pipeline.augment.operations import Op, Program, apply

FILL = (124, 116, 104)
AMOUNTS = {
    **dict.fromkeys((Op.IDENTITY, Op.AUTO_CONTRAST, Op.EQUALIZE, Op.INVERT), (0,)),
    **dict.fromkeys((Op.BRIGHTNESS, Op.CONTRAST, Op.COLOR, Op.SHARPNESS), (0.01, 0.37, 1.63, 1.99)),
    **dict.fromkeys((Op.SHEAR_X, Op.SHEAR_Y), (-0.99, 0.21)),
    **dict.fromkeys((Op.TRANSLATE_X, Op.TRANSLATE_Y), (-32, 20.6)),
    Op.ROTATE: (-21.3, 135),
    Op.POSTERIZE: (1, 2, 8),
    Op.SOLARIZE: (0, 76.5, 256),
    Op.SOLARIZE_ADD: (0, 77),
    Op.HUE: (-0.1, 0.5),
}
_ENHANCERS = {
    Op.BRIGHTNESS: ImageEnhance.Brightness,
    Op.CONTRAST: ImageEnhance.Contrast,
    Op.COLOR: ImageEnhance.Color,
    Op.SHARPNESS: ImageEnhance.Sharpness,
}


def in_pillow(image: Image.Image, op: Op, amount: float) -> Image.Image:
    warping = {"resample": Image.Resampling.BILINEAR, "fillcolor": FILL}
    if op in _ENHANCERS:
        return _ENHANCERS[op](image).enhance(amount)
    affine = {
        Op.SHEAR_X: (1, amount, 0, 0, 1, 0),
        Op.SHEAR_Y: (1, 0, 0, amount, 1, 0),
        Op.TRANSLATE_X: (1, 0, amount, 0, 1, 0),
        Op.TRANSLATE_Y: (1, 0, 0, 0, 1, amount),
    }
    if op in affine:
        return image.transform(image.size, Image.Transform.AFFINE, affine[op], **warping)

    def turned_hue() -> Image.Image:
        hue, *rest = image.convert("HSV").split()
        turned = hue.point(lambda level: (level + round(amount * 255)) % 255)
        return Image.merge("HSV", [turned, *rest]).convert("RGB")

    return {
        Op.IDENTITY: image.copy,
        Op.AUTO_CONTRAST: lambda: ImageOps.autocontrast(image),
        Op.EQUALIZE: lambda: ImageOps.equalize(image),
        Op.INVERT: lambda: ImageOps.invert(image),
        Op.POSTERIZE: lambda: ImageOps.posterize(image, int(amount)),
        Op.SOLARIZE: lambda: ImageOps.solarize(image, amount),
        Op.SOLARIZE_ADD: lambda: image.point(lambda v: min(v + int(amount), 255) if v < 128 else v),
        Op.ROTATE: lambda: image.rotate(amount, **warping),
        Op.HUE: turned_hue,
    }[op]()


def in_ours(images: np.ndarray, op: Op, amount: float) -> np.ndarray:
    ops, amounts = tf.fill([len(images), 1], int(op)), tf.fill([len(images), 1, 3], float(amount))
    return _compiled(op, images, ops, amounts).numpy()


@tf.function(jit_compile=True, autograph=False)
def _compiled(op: Op, *batch: tf.Tensor) -> tf.Tensor:
    return apply(Program((frozenset([op]),), FILL), *batch)


def differences(photos: list[Image.Image], op: Op) -> np.ndarray:
    """In levels, for every value of every photograph at each of the operation's amounts."""
    images, found = np.stack(photos), []
    for amount in AMOUNTS[op]:
        theirs = np.stack([in_pillow(photo, op, amount) for photo in photos])
        found.append(np.abs(in_ours(images, op, amount).astype(np.int16) - theirs))
    return np.stack(found)
