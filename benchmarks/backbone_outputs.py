"""Our features or logits beside timm's or Transformers', on photographs.

python -m benchmarks.backbone_outputs FOLDER WEIGHTS[:PIXELS]...
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.interleave import peer
from trainer.config import Config, Role
from trainer.config.resolution import Brought, resolve
from trainer.models import pretrained
from trainer.models.factory import build_model, named_variables, with_embeddings
from trainer.pipeline.on_device import normalise
from trainer.pipeline.transforms import evaluation_image


def compare(weights: str, size: int, files: list[Path], scratch: str) -> str:
    peer("backbone_outputs.py", weights, size, scratch, *files)
    reference = np.load(Path(scratch, "reference.npz"))
    expected = reference["outputs"]
    has_head = expected.shape[1] == 1000
    found = pretrained.load(weights if "/" in weights else scratch, new_head=not has_head)
    given = Config().updated({"Input.image_size": size})
    own = found.brings(given, Role.PREPROCESSING | Role.HEAD)
    config = resolve(given.given, Brought("weights", own))
    model, variables = build_model(config, 1000), found.at_image_size(config).variables
    for name, value in variables.items():
        named_variables(model)[name].assign(value)

    def difference(images: tf.Tensor) -> float:
        logits, features = with_embeddings(model, lambda: model(images))
        return np.abs((logits if has_head else features) - expected).max()

    pixels = tf.stack([evaluation_image(file.read_bytes(), config.input) for file in files])
    return (
        f"{weights} at {size} px, whose outputs reach {np.abs(expected).max():.1f}: they differ by "
        f"at most {difference(reference['images'].transpose(0, 2, 3, 1)):.1g} on its pixels, and "
        f"{difference(normalise(tf.cast(pixels, tf.float32), config.input)):.1g} on ours."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("weights", nargs="+", help="Without a slash, timm draws random weights")
    parser.add_argument("--pictures", type=int, default=8)
    given = parser.parse_args()
    photographs = sorted(given.folder.rglob("*.JPEG"))[: given.pictures]
    for one in given.weights:
        name, _, side = one.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, int(side or 224), photographs, folder), flush=True)
