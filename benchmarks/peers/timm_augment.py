"""What timm's and torchvision's augmentations choose, and how fast timm's is."""

import collections
import json
import random
import re
import sys
from unittest import mock

import numpy as np
import torch
from PIL import Image
from timm.data import rand_augment_transform
from torchvision import transforms
from turns import serve

RSB_A2 = "rand-m7-mstd0.5-inc1"


def our_name(name: str) -> str:
    name = re.sub("Increasing|Rel", "", name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()


def rand_augment(size: int, draws: int) -> dict[str, list[float]]:
    policy, found = rand_augment_transform(RSB_A2, {}), collections.defaultdict(list)

    def recorder(name: str):
        def record(image, amount=0, **_):
            found[our_name(name)].append(amount * size if name.endswith("Rel") else amount)
            return image

        return record

    for op in policy.ops:
        op.aug_fn = recorder(op.name)
    for _ in range(draws):
        policy(None)
    return {"IDENTITY": [0] * (2 * draws - sum(map(len, found.values()))), **found}


def trivial_augment(size: int, draws: int) -> dict[str, list[float]]:
    found, image = collections.defaultdict(list), Image.new("RGB", (size, size))

    def record(image, name, magnitude, **_):
        if name in ("Brightness", "Color", "Contrast", "Sharpness"):
            magnitude += 1
        found[our_name(name)].append(int(magnitude) if "Translate" in name else magnitude)

    with mock.patch.object(transforms.autoaugment, "_apply_op", record):
        for _ in range(draws):
            transforms.TrivialAugmentWide()(image)
    return found


def color_jitter(draws: int) -> dict[str, list[float]]:
    jitter = transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    factors = zip(*(jitter.get_params(*ranges)[1:] for _ in range(draws)), strict=True)
    return dict(zip(("BRIGHTNESS", "CONTRAST", "COLOR", "HUE"), factors, strict=True))


def erasing(size: int, draws: int) -> list[list[int]]:
    found, image = [], torch.zeros(3, size, size)
    with mock.patch.object(transforms.functional, "erase", lambda _, *box: found.append(box[:4])):
        for _ in range(draws):
            transforms.RandomErasing(0.5)(image)
    return found


if __name__ == "__main__":
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    if sys.argv[1] == "speed":
        photos = list(map(Image.fromarray, np.load(sys.argv[2])))
        policy = rand_augment_transform(RSB_A2, {"interpolation": Image.Resampling.BILINEAR})
        serve(lambda: [np.asarray(policy(photo)) for photo in photos], len(photos))
    size, draws = map(int, sys.argv[2:])
    drawn = {
        "rand_augment": rand_augment(size, draws),
        "trivial_augment": trivial_augment(size, draws),
        "color_jitter": color_jitter(draws),
        "erasing": erasing(size, draws),
    }
    print(json.dumps(drawn))
