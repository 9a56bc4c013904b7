"""Plays Hugging Face's server, with functions that fill a real cache."""

import json
import types

import huggingface_hub
import huggingface_hub.constants
from safetensors.numpy import save

from tests.support import data, torch_style

FIRST, SECOND = "a" * 40, "b" * 40
NAME = "timm/resnet18.mine"


def failure(status, kind=OSError):
    error = kind.__new__(kind)
    error.args, error.response = (f"{status} Error",), types.SimpleNamespace(status_code=status)
    return error


def model(mean, licence):
    config = {"architecture": "resnet18", "label_names": data.CLASSES}
    config["pretrained_cfg"] = {"mean": [mean] * 3, "std": [1] * 3, "input_size": [3, 32, 32]}
    return {
        "model.safetensors": save(torch_style.state_dict(3, seed=int(mean * 10))),
        "config.json": json.dumps(config).encode(),
        "README.md": f"---\r\n{licence}\r\n---\r\n# Mine".encode(),
    }


class Hub:
    def __init__(self, cache):
        self.cache, self.asked, self.failures, self.download_fails = cache, [], [], False
        self.commits = {FIRST: model(0.1, "license: cc-by-nc-4.0")}
        self.main = FIRST

    def model_info(self, repository, revision, timeout):
        self.asked.append(repository)
        if self.failures:
            raise self.failures.pop()
        names = self.commits[revision or self.main]
        return types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename=n) for n in names])

    def snapshot_download(self, repository, revision, allow_patterns):
        own, commit = self.cache / f"models--{repository.replace('/', '--')}", revision or self.main
        if revision is None:
            data.write(own / "refs/main", commit.encode())
        for name in self.commits[commit].keys() & set(allow_patterns):
            data.write(own / "snapshots" / commit / name, self.commits[commit][name])
        self.main = max(self.commits)  # Someone pushes between two requests.
        return str(own / "snapshots" / commit)

    def hf_hub_download(self, repository, name, revision):
        if self.download_fails:
            raise failure(503)
        self.snapshot_download(repository, revision, [name])


def serve(cache, monkeypatch):
    stand_in = Hub(cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    for name in ("model_info", "snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(stand_in, name))
    monkeypatch.setattr("trainer.storage.hub.time", types.SimpleNamespace(sleep=lambda _: None))
    return stand_in
