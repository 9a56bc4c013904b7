"""A student under `Recipe.teacher`."""

import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import log_softmax

import trainer
from tests.support import by_hand, data, runs
from tests.support.rig import Rig
from trainer.errors import UsageError
from trainer.models.blueprint import units
from trainer.models.torch_format import to_torch
from trainer.runs.teacher import find_teacher
from trainer.training.distillation import create_objective
from trainer.training.step import TrainStep

OWN = {"Input.image_size": 24, "Input.mean": (0.2, 0.3, 0.4), "Recipe.ema_decay": 0.5}


@pytest.fixture(scope="module")
def teacher(folders, tmp_path_factory):
    """It has its own size and normalisation, and averaged weights."""
    run = tmp_path_factory.mktemp("teacher")
    assert runs.train(folders, run, OWN | {"Recipe.epochs": 4})["top_1"] == 1
    return run


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The safetensors of a ResNet-18 with ImageNet's outputs."""
    tensors = {"fc/kernel": np.zeros((512, 1000), "f"), "fc/bias": np.zeros(1000, "f")}
    for unit in units("resnet18"):
        tensors[f"{unit.conv}/kernel"] = np.zeros(
            (unit.size, unit.size, unit.inputs, unit.filters), "f"
        )
        for name in ("gamma", "beta", "moving_mean", "moving_variance"):
            tensors[f"{unit.norm}/{name}"] = np.ones(unit.filters, "f")
    folder = tmp_path_factory.mktemp("resnet")
    save_file(to_torch("resnet18", tensors), folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("arrangement", "tolerance"),
    [
        ({}, 1e-4),
        (
            {"Runtime.num_devices": 2, "Runtime.xla": True, "Runtime.precision": "mixed_bfloat16"},
            3e-2,
        ),
    ],
)
def test_the_teacher_sees_the_mixture_in_its_own_terms(teacher, arrangement, tolerance):
    settings = {
        "Recipe.teacher": str(teacher),
        "Recipe.teacher_weight": 0.75,
        "Recipe.teacher_temperature": 2,
    }
    rig = Rig(settings | arrangement, "perceptron")
    matched = find_teacher(rig.config).for_classes(["red", "blue", "green"], numbered=False)
    objective = create_objective(rig.config, rig.devices, matched)
    step = TrainStep(rig.config, rig.devices, rig.state, rig.layout, rig.schedule, objective)
    batch = rig.batch() | {"blend": np.full(8, 0.25, "f"), "patch": np.zeros((8, 4), "f")}
    loss = step.run(rig.feed(batch), 1).sums[0]

    partners = np.arange(8) ^ 1
    mixed = (0.75 * batch["image"] + 0.25 * batch["image"][partners]).astype(np.float32)
    planes = [
        [Image.fromarray(p).resize((24, 24), Image.BILINEAR) for p in one.transpose(2, 0, 1)]
        for one in mixed
    ]
    images = (np.array(planes).transpose(0, 2, 3, 1) / 255 - (0.2, 0.3, 0.4)) / (
        0.229,
        0.224,
        0.225,
    )
    answers = trainer.load_model(trainer.load_config([], {"Run.model_dir": teacher}))(images)
    wanted = log_softmax(answers.numpy()[:, [2, 0, 1]] / 2, 1)
    logits = np.log(by_hand.forward(by_hand.initial_weights(), mixed.max((1, 2)))[2])
    divergence = np.sum(np.exp(wanted) * (wanted - log_softmax(logits / 2, 1)))
    targets = 0.75 * np.eye(3)[batch["label"]] + 0.25 * np.eye(3)[batch["label"][partners]]
    expected = 0.25 * -np.sum(targets * logits) + 0.75 * 4 * divergence
    assert loss == pytest.approx(expected, rel=tolerance)


def test_a_student_learns_from_the_teacher_alone_and_resumes_only_with_it(teacher, tmp_path):
    # Every training label is wrong.
    shifted = [(content, (label + 1) % 3) for content, label in data.pictures(48, 5)]
    root = data.write_folders(tmp_path / "data", {"train": shifted, "val": data.pictures(12, 6)})
    settings = {"Recipe.teacher": str(teacher), "Recipe.teacher_weight": 1, "Recipe.epochs": 4}
    whole = runs.train(root, tmp_path / "whole", settings)
    assert whole["top_1"] > 0.9
    assert {name.split("/")[0] for name in runs.tensors(tmp_path / "whole")} == {
        "model",
        "momentum",
        "guard",
        "step",
    }

    trainer.train(
        runs.config(root, run := tmp_path / "run", settings), callbacks=[runs.StopAfterAnEpoch()]
    )
    moved = shutil.copytree(teacher, tmp_path / "moved")
    older = shutil.copytree(teacher, tmp_path / "older")
    max(older.glob("checkpoints/*.json")).unlink()
    with pytest.raises(UsageError, match="the teacher's hash: was"):
        runs.train(root, run, settings | {"Recipe.teacher": str(older)})
    resumed = runs.train(root, run, settings | {"Recipe.teacher": str(moved)})
    assert resumed["weights_sha256"] == whole["weights_sha256"]

    shutil.rmtree(moved)
    trainer.export(trainer.load_config([], {"Run.model_dir": run}), tmp_path / "out")
    assert f"distilled from {teacher.name}." in (tmp_path / "out/README.md").read_text()


def test_a_student_holds_out_nothing_that_its_teacher_trained_on(teacher, folders, tmp_path):
    root = shutil.copytree(folders / "train", tmp_path / "data")
    for number, (content, label) in enumerate(data.pictures(6, 9)):
        data.write(root / data.CLASSES[label] / f"new {number}.jpg", content)
    settings = {"Recipe.teacher": str(teacher), "Input.holdout_fraction": 0.5}
    plan = trainer.train(runs.config(root, None, settings), dry_run=True)
    assert 0 < plan["validation_images"] <= 6


def test_the_plan_and_the_estimate_count_the_teacher(resnet):
    def plan(bindings):
        config = trainer.load_config([], bindings | {"Runtime.num_devices": 1})
        return trainer.train(config, dry_run=True, machine="p3.8xlarge")

    batch = {"Recipe.batch_size": 410}
    alone, taught = plan(batch), plan(batch | {"Recipe.teacher": resnet})
    images = alone["total_steps"] * 410
    # torchvision gives ResNet-18 1.81 billion multiply-adds.
    assert taught["training_flops"] - alone["training_flops"] == pytest.approx(
        3.63e9 * images, rel=0.005
    )
    assert 1.05 < taught["estimate"]["hours"] / alone["estimate"]["hours"] < 1.2
    assert [one["estimate"]["overhead"]["teacher"] for one in (alone, taught)] == [0, 1 / 60]
    assert (alone["accumulation_steps"], taught["accumulation_steps"]) == (1, 2)


def test_a_plan_without_data_is_for_the_network_of_the_weights(resnet):
    config = trainer.load_config([], {"Model.weights": resnet, "Runtime.num_devices": 1})
    assert trainer.train(config, dry_run=True, machine="p3.8xlarge")["parameters"] == 11_689_512


def test_with_weights_the_length_is_that_of_fine_tuning(teacher, resnet, folders):
    bindings = {"Model.weights": resnet, "Recipe.teacher": teacher, "Input.data_dir": folders}
    plan = trainer.train(trainer.load_config(["distill.gin"], bindings), dry_run=True)
    assert (plan["epochs"], plan["batch_size"], plan["teacher"]) == (10, 32, str(teacher))


def test_mistakes_are_named_before_the_run(teacher, resnet, folders, tmp_path):
    for settings, message in (
        ({"Recipe.teacher": str(resnet)}, "Recipe.teacher cannot teach these classes.* blue"),
        (
            {"Recipe.teacher": str(tmp_path / "absent")},
            "Recipe.teacher cannot be used. There is no",
        ),
        ({"Recipe.teacher": str(tmp_path / "run")}, "name the same run"),
        ({"Recipe.teacher_weight": 0.9}, "no effect with Recipe.teacher = None"),
    ):
        with pytest.raises(UsageError, match=message):
            runs.train(folders, tmp_path / "run", settings)
        assert not (tmp_path / "run/run.json").exists()
