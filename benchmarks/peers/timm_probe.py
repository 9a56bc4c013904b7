"""The short script that a team would write: timm's features and scikit-learn's regression.

timm_probe.py TRAIN_FOLDER TEST_FOLDER WEIGHTS
"""

import json
import sys

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision import datasets, transforms

SIZE = 224
train, test, weights = sys.argv[1:]
size = {"img_size": SIZE} if "_patch" in weights else {}
model = timm.create_model(f"hf-hub:{weights}", pretrained=True, num_classes=0, **size).eval()
usual = timm.data.resolve_model_data_config(model)
prepare = transforms.Compose(
    [
        transforms.Resize((SIZE, SIZE), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(usual["mean"], usual["std"]),
    ]
)


def features(folder: str) -> tuple[np.ndarray, list[int]]:
    pictures = datasets.ImageFolder(folder, prepare)
    with torch.inference_mode():
        rows = [model(images) for images, _ in torch.utils.data.DataLoader(pictures, 16)]
    return torch.cat(rows).numpy(), pictures.targets


head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*features(train))
print(json.dumps({"top_1": head.score(*features(test))}))
