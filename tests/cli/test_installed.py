"""The package as pip installs it, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("trainer", "gin", "data"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file(wheel):
    places = {"trainer": "trainer", "gin": "trainer/configs", "data": "trainer/data"}
    expected = {
        f"{place}/{path.relative_to(ROOT / folder)}"
        for folder, place in places.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {n for n in zipfile.ZipFile(wheel).namelist() if n.startswith("trainer/")} == expected


@pytest.mark.slow
def test_the_demo_is_found_outside_the_checkout(wheel, tmp_path, processes):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    job = processes.command(
        *("train", "--gin_file", "demo.gin", "--model_dir", "run", "--json"),
        *("--gin_param", "Recipe.epochs=0.02", "--gin_param", "Model.name=resnet18"),
        env={"PYTHONPATH": str(tmp_path / "site")},
        cwd=tmp_path,
    )
    assert job.result()["eval_images"] == 1000
    assert (
        str(tmp_path / "site/trainer/data") in (tmp_path / "run/operative_config.gin").read_text()
    )


def test_the_sample_is_small():
    assert sum(path.stat().st_size for path in (ROOT / "data/fashion_mnist").iterdir()) < 6e6


@pytest.mark.slow
def test_the_demo_reaches_80_percent(tmp_path, processes):
    job = processes.command("train", "--gin_file", "demo.gin", "--model_dir", tmp_path, "--json")
    job.popen.wait()
    assert job.result()["top_1"] >= 0.8
