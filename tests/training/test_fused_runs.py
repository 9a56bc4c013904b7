"""Whole runs through the fused layers, on a bottleneck ResNet of five blocks."""

import shutil

import numpy as np
import pytest

import trainer
from tests.support import runs
from trainer.registry import NETWORKS

SETTINGS = {
    "Input.image_size": 64,
    "Recipe.batch_size": 48,
    "Recipe.learning_rate": 0.01,
    "Recipe.warmup_epochs": 0,
    "Model.zero_gamma": False,
    "Model.stochastic_depth": 0.3,
    "Model.dropout": 0.2,
    "Model.blur": True,
    "Runtime.num_devices": 2,
    "Runtime.accumulation_steps": 2,
}


@pytest.fixture(autouse=True)
def five_blocks(monkeypatch):
    monkeypatch.setitem(NETWORKS["resnet50"].options, "blocks", (2, 1, 1, 1))


def train(data, folder, fused, *callbacks, settings=None):
    settings = SETTINGS | {"Runtime.fused_layers": fused} | (settings or {})
    return trainer.train(runs.config(data, folder, settings, None), callbacks=callbacks)


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits_and_may_change_its_layers(folders, tmp_path):
    whole = train(folders, tmp_path / "whole", True)
    assert train(folders, tmp_path / "halves", True, runs.StopAfterAnEpoch())["step"] == 1
    shutil.copytree(tmp_path / "halves", tmp_path / "switched")
    assert train(folders, tmp_path / "halves", True)["weights_sha256"] == whole["weights_sha256"]

    train(folders, tmp_path / "switched", False)
    launches = runs.read_json(tmp_path / "switched/run.json")["launches"]
    assert [launch["plan"]["fused_layers"] for launch in launches] == [True, False]
    before = runs.tensors(tmp_path / "whole", 1)
    fused, plain = (runs.tensors(tmp_path / name) for name in ("whole", "switched"))
    assert fused.keys() == plain.keys()
    for name in (name for name in plain if name.startswith("model/")):
        moved = np.linalg.norm(plain[name] - before[name])
        assert np.linalg.norm(fused[name] - plain[name]) < 0.03 * moved, name


@pytest.mark.slow
def test_float16_with_growing_images_has_the_plain_layers_losses(folders, tmp_path):
    settings = {
        "Runtime.precision": "mixed_float16",
        "Runtime.xla": True,
        "Runtime.num_devices": 1,
        "Input.start_image_size": 32,
        "Recipe.resize_epochs": (45, 45),
    }
    losses = []
    for fused in (True, False):
        summary = train(folders, tmp_path / str(fused), fused, settings=settings)
        history = runs.history(tmp_path / str(fused))
        losses.append([summary["skipped_steps"], *(epoch["train"]["loss"] for epoch in history)])
    np.testing.assert_allclose(*losses, rtol=3e-3)


@pytest.mark.slow
def test_sam_changes_the_gradient_as_it_does_in_the_plain_layers(folders, tmp_path):
    def gradient(fused, rho):
        folder = tmp_path / f"{fused}-{rho}"
        settings = {"Runtime.xla": True, "Runtime.num_devices": 1, "Recipe.sam_rho": rho}
        train(folders, folder, fused, runs.StopAfterAnEpoch(), settings=settings)
        saved = sorted(runs.tensors(folder, 1).items())
        return np.concatenate([one.ravel() for name, one in saved if name.startswith("momentum/")])

    plain, fused, without = gradient(False, 0.05), gradient(True, 0.05), gradient(False, 0)
    # ReLUs switch on the way uphill: 0.1% more rho moves the plain layers' gradient by 3%.
    assert np.linalg.norm(fused - plain) < 0.15 * np.linalg.norm(without - plain)
