"""Commands that run beside a job leave it its accelerators."""

import os
import subprocess
import types

import pytest

from tests.support import data, runs
from trainer.cli import commands
from trainer.cli.main import main
from trainer.errors import UsageError
from trainer.inference import predict
from trainer.runtime import machine, process

ARGUMENTS = {
    "predict": ["a.jpg"],
    "export": ["--output", "out"],
    "prepare": ["from", "to"],
    "verify": [],
    "benchmark": [],
    "tune": ["--output", "out.gin"],
    "report": ["--output", "out"],
    "doctor": [],
    "train": [],
    "evaluate": [],
}


@pytest.fixture
def environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")}
    monkeypatch.setattr(os, "environ", kept | {"CUDA_VISIBLE_DEVICES": "2,3"})


def access(environment):
    return environment.get("CUDA_VISIBLE_DEVICES"), environment.get("TPU_LOAD_LIBRARY")


@pytest.mark.parametrize("command", ARGUMENTS)
def test_only_train_and_evaluate_can_reach_them(environment, monkeypatch, command):
    seen = []

    def record(*_):
        seen.extend(map(access, (os.environ, process.environment_with_accelerators())))
        return commands.Outcome({}, "")

    monkeypatch.setattr(commands, command, record)
    assert main([command, *ARGUMENTS[command]]) == 0
    assert seen[0] == (("2,3", None) if command in ("train", "evaluate") else ("-1", "0"))
    assert seen[1] == access(os.environ) == ("2,3", None)


@pytest.mark.parametrize("command", ["benchmark", "doctor"])
def test_the_children_get_them(environment, monkeypatch, command):
    seen = []

    def start(words, **options):
        seen.append(access(options["env"]))
        raise UsageError("Far enough.")

    monkeypatch.setattr(subprocess, "Popen", start)
    assert main([command]) == 2
    assert seen == [("2,3", None)]


@pytest.mark.parametrize(("used_gib", "taken"), [((15, 0.3), "GPU-1"), ((15, 15), None)])
def test_predict_takes_a_gpu_only_if_it_is_asked_to_and_one_is_idle(
    environment, monkeypatch, tmp_path, used_gib, taken
):
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
        "nvmlDeviceGetMemoryInfo": lambda h: types.SimpleNamespace(used=used_gib[h] * 2**30),
    }
    for name, stand_in in nvml.items():
        monkeypatch.setattr(machine.pynvml, name, stand_in)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    image = str(data.write(tmp_path / "a.png", data.solid([0, 0, 0])))
    with pytest.raises(UsageError, match="No model was named" if taken else "Every GPU is in use"):
        predict.predict(runs.config(None, None, {"Runtime.device": "gpu"}), [image], 1, None)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == (taken or "0,1")
