"""torchvision's ResNet-50 under the recipe of benchmarks/tiny_imagenet.gin. Prints its top-1."""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from torchvision import datasets, models, transforms

EPOCHS, BATCH, PEAK_RATE = 10, 100, 0.1 * 100 / 256
TO_INPUT = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


def validation_set(root: Path, label_of: dict[str, int]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [line.split() for line in (root / "val_annotations.txt").read_text().splitlines()]
    images = [TO_INPUT(datasets.folder.pil_loader(root / "images" / row[0])) for row in rows]
    return torch.stack(images), torch.tensor([label_of[row[1]] for row in rows])


def train(root: Path) -> float:
    augment = [transforms.RandomResizedCrop(64, (0.35, 1)), transforms.RandomHorizontalFlip()]
    photos = datasets.ImageFolder(root / "train", transforms.Compose([*augment, TO_INPUT]))
    batches = torch.utils.data.DataLoader(photos, BATCH, shuffle=True, drop_last=True)
    held_images, held_labels = validation_set(root / "val", photos.class_to_idx)

    model = models.resnet50(num_classes=len(photos.classes), zero_init_residual=True)
    torch.nn.init.normal_(model.fc.weight, std=0.01)
    torch.nn.init.zeros_(model.fc.bias)
    model.to(memory_format=torch.channels_last)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in model.parameters() if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, PEAK_RATE, momentum=0.9, nesterov=True)

    def share_of_peak(step: int) -> float:
        epoch = step / len(batches)
        return epoch if epoch < 1 else (1 + math.cos(math.pi * (epoch - 1) / (EPOCHS - 1))) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            top_1 = (model(held_images).argmax(1) == held_labels).float().mean().item()
        print(f"torchvision, epoch {epoch}: top-1 {top_1:.1%}", file=sys.stderr)
    return top_1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny_imagenet", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    print(json.dumps({"top_1": train(arguments.tiny_imagenet)}))
