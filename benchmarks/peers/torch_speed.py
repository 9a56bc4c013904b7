"""torchvision's training input or its ResNet-50 step, timed once.

torch_speed.py input FOLDER_OF_JPEGS
torch_speed.py step
"""

import io
import json
import resource
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from torchvision import models, transforms

BATCH, WARM_UP_STEPS, TIMED_STEPS, TIMED_IMAGES = 16, 2, 4, 1000


def training_input(folder: str) -> dict[str, float]:
    """On one thread and from memory, which leaves out a DataLoader's own cost."""
    torch.set_num_threads(1)
    jpegs = [path.read_bytes() for path in sorted(Path(folder).rglob("*.JPEG"))[:TIMED_IMAGES]]
    prepare = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    started = time.process_time()
    for number in range(TIMED_IMAGES):
        prepare(Image.open(io.BytesIO(jpegs[number % len(jpegs)])).convert("RGB"))
    return {"images/CPU-s": TIMED_IMAGES / (time.process_time() - started)}


def step() -> dict[str, float]:
    model = models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, nesterov=True)
    images = torch.randn(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    for number in range(WARM_UP_STEPS + TIMED_STEPS):
        if number == WARM_UP_STEPS:
            started = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(BATCH)).backward()
        optimizer.step()
    return {
        "images/s": BATCH * TIMED_STEPS / (time.perf_counter() - started),
        "GB at peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


if __name__ == "__main__":
    print(json.dumps({"input": training_input, "step": step}[sys.argv[1]](*sys.argv[2:])))
