"""torchvision's training input, its ResNet-50 step or one of timm's, as one side of a comparison.

torch_speed.py input FOLDER_OF_JPEGS
torch_speed.py step
torch_speed.py timm NETWORK {sgd,adamw,forward} {float32,mixed_bfloat16} {eager,compiled}
"""

import io
import itertools
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision import models, transforms
from turns import serve

BATCH, IMAGES_PER_TURN = 16, 200


def training_input(folder: str) -> None:
    """On one thread and from memory, which leaves out a DataLoader's own cost."""
    torch.set_num_threads(1)
    jpegs = [path.read_bytes() for path in sorted(Path(folder).rglob("*.JPEG"))[:2000]]
    prepare = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    stream = itertools.cycle(jpegs)

    def turn() -> None:
        for jpeg in itertools.islice(stream, IMAGES_PER_TURN):
            prepare(Image.open(io.BytesIO(jpeg)).convert("RGB"))

    serve(turn, IMAGES_PER_TURN)


def step() -> None:
    model = models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, nesterov=True)
    images = torch.randn(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last)

    def turn() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(BATCH)).backward()
        optimizer.step()

    serve(turn, BATCH)


def timm_step(network: str, work: str, precision: str, mode: str) -> None:
    """At its best: channels last, a fused optimizer, and frozen weights for the forward pass."""
    size = {"img_size": 224} if "_patch" in network else {}
    model = timm.create_model(network, num_classes=1000, **size).train(work != "forward")
    model.to(memory_format=torch.channels_last)
    images = torch.randn(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    if work == "sgd":
        options = {"momentum": 0.9, "weight_decay": 1e-4, "nesterov": True, "fused": True}
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if mode == "compiled":
        model = torch.compile(model, options={"freezing": work == "forward"})

    def turn() -> None:
        mixed = torch.autocast("cpu", torch.bfloat16, enabled=precision != "float32")
        with torch.set_grad_enabled(work != "forward"), mixed:
            logits = model(images)
        if work != "forward":
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits.float(), torch.arange(BATCH)).backward()
            optimizer.step()

    turn()
    serve(turn, BATCH)


if __name__ == "__main__":
    {"input": training_input, "step": step, "timm": timm_step}[sys.argv[1]](*sys.argv[2:])
