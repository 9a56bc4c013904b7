"""A ResNet-18 in PyTorch's layout, and its forward pass in NumPy, written apart from ours."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def state_dict(classes=1000, seed=0):
    random, tensors = np.random.default_rng(seed), {}

    def unit(conv, norm, inputs, outputs, size):
        spread = (inputs * size * size) ** -0.5
        tensors[f"{conv}.weight"] = random.normal(0, spread, (outputs, inputs, size, size))
        for name, low in (
            ("weight", 1),
            ("bias", -0.1),
            ("running_mean", -0.1),
            ("running_var", 1),
        ):
            tensors[f"{norm}.{name}"] = random.uniform(low, low + 0.3, outputs)

    unit("conv1", "bn1", 3, 64, 7)
    for stage, width in enumerate([64, 128, 256, 512], start=1):
        inputs = max(width // 2, 64)
        if stage > 1:
            unit(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", inputs, width, 1)
        for block, number in ("01", "02", "11", "12"):
            prefix = f"layer{stage}.{block}"
            unit(f"{prefix}.conv{number}", f"{prefix}.bn{number}", inputs, width, 3)
            inputs = width
    tensors |= {"fc.weight": random.normal(0, 0.05, (classes, 512)), "fc.bias": np.zeros(classes)}
    return {name: value.astype(np.float32) for name, value in tensors.items()}


def forward(tensors, image):
    """From one height × width × 3 image of bytes to its logits."""

    def windows(x, size, stride):
        padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2])
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def unit(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = np.tensordot(kernel, windows(x, kernel.shape[-1], stride), ([1, 2, 3], [0, 3, 4]))
        names = ("weight", "bias", "running_mean", "running_var")
        scale, shift, mean, variance = (tensors[f"{norm}.{n}"][:, None, None] for n in names)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    x = windows(unit(x, "conv1", "bn1", 2).clip(0), 3, 2).max((3, 4))
    for name in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        stride, shortcut = 1, x
        if f"{name}.downsample.0.weight" in tensors:
            stride, shortcut = 2, unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = unit(x, f"{name}.conv1", f"{name}.bn1", stride).clip(0)
        x = (unit(x, f"{name}.conv2", f"{name}.bn2") + shortcut).clip(0)
    return tensors["fc.weight"] @ x.mean((1, 2)) + tensors["fc.bias"]
