"""ResNet-18 trained by timm's parts as its train.py joins them, under short_rsb_a3.gin."""

import argparse
import json
import sys
from pathlib import Path

import timm
import torch
from timm.data import Mixup, create_loader
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import random_seed
from torchvision import datasets

EPOCHS, BATCH = 8, 100


class Validation(torch.utils.data.Dataset):
    transform = None

    def __init__(self, root: Path, label_of: dict[str, int]) -> None:
        rows = [line.split() for line in (root / "val_annotations.txt").read_text().splitlines()]
        self.samples = [(root / "images" / row[0], label_of[row[1]]) for row in rows]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        return self.transform(datasets.folder.pil_loader(path)), label


def loader(dataset: torch.utils.data.Dataset, size: int, **options: object):
    in_this_process = {"use_prefetcher": False, "num_workers": 0, "persistent_workers": False}
    return create_loader(
        dataset, size, BATCH, interpolation="bicubic", **in_this_process, **options
    )


def train(root: Path) -> float:
    photos = datasets.ImageFolder(root / "train")
    batches = loader(photos, 24, is_training=True, auto_augment="rand-m6-mstd0.5-inc1")
    held = loader(Validation(root / "val", photos.class_to_idx), 32, crop_pct=0.95)
    classes = len(photos.classes)
    mix = Mixup(mixup_alpha=0.1, cutmix_alpha=1, label_smoothing=0, num_classes=classes)
    model = timm.create_model("resnet18", num_classes=classes).to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(model, "lamb", 8e-3, weight_decay=0.02)
    by_step = {"step_on_epochs": False, "updates_per_epoch": len(batches)}
    schedule, _ = create_scheduler_v2(optimizer, "cosine", EPOCHS, warmup_epochs=1, **by_step)
    loss_of = BinaryCrossEntropy(target_threshold=0.2)
    for epoch in range(EPOCHS):
        model.train()
        for step, batch in enumerate(batches, epoch * len(batches) + 1):
            images, targets = mix(*batch)
            optimizer.zero_grad()
            loss_of(model(images), targets).backward()
            optimizer.step()
            schedule.step_update(step)
        model.eval()
        with torch.no_grad():
            top_1 = torch.cat([model(x).argmax(1) == y for x, y in held]).float().mean().item()
        print(f"timm, epoch {epoch + 1}: top-1 {top_1:.1%}", file=sys.stderr)
    return top_1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny_imagenet", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random_seed(arguments.seed)
    print(json.dumps({"top_1": train(arguments.tiny_imagenet)}))
