"""What the schema and the Dockerfile linter in `make lint` do not check."""

import configparser
import re
import subprocess

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.processes import ROOT

TEXT = (ROOT / "cloudbuild.yaml").read_text()
BUILD = yaml.safe_load(TEXT)


def test_substitutions_and_their_uses_match():
    assert BUILD.keys() == {"substitutions", "steps", "images", "options", "timeout"}
    commands = yaml.dump([BUILD["steps"], BUILD["images"]], width=1000).replace("$$", "")
    # A manual submit sets only these two of the built-in ones.
    assert set(re.findall(r"\$\{?(\w+)", commands)) == {
        *BUILD["substitutions"],
        "PROJECT_ID",
        "BUILD_ID",
    }


def test_every_image_is_built_tested_and_pushed():
    built = [step["env"][0].removeprefix("ACCELERATOR=") for step in BUILD["steps"]]
    assert sorted(built) == ["cpu", "gpu", "tpu"]
    assert all("image_test.sh" in step["args"][1] for step in BUILD["steps"])
    tags = {image.rpartition(":")[2] for image in BUILD["images"]}
    assert tags == {name + suffix for name in built for suffix in ("", "-$BUILD_ID")}


@pytest.mark.parametrize(
    ("lock", "extras"), [("cpu", []), ("gpu", ["gpu", "s3"]), ("tpu", []), ("dev", ["dev", "s3"])]
)
def test_locks_satisfy_setup_cfg(lock, extras):
    pins = dict(
        line.split("==") for line in (ROOT / f"requirements/{lock}.txt").read_text().split()
    )
    if lock == "tpu":
        assert "tensorflow" not in pins and pins["libtpu"] == "0.0.14"
        pins["tensorflow"] = pins["tensorflow-tpu"]
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    texts = [
        setup["options"]["install_requires"],
        *(setup["options.extras_require"][e] for e in extras),
    ]
    for requirement in map(Requirement, "".join(texts).split()):
        assert pins[requirement.name] in requirement.specifier


def test_cloud_build_is_sent_what_it_needs_and_no_stray_file(tmp_path):
    """.gcloudignore has the syntax of .gitignore, so git can judge it."""
    copied = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    needed = [f"{name}/file" if (ROOT / name).is_dir() else name for name in copied]
    needed += ["Dockerfile", ".dockerignore", "tests/container/image_test.sh"]
    stray = ["key.json", "exported/saved_model.pb", ".env", "trainer/.env", "data/imagenet/a.JPEG"]
    (tmp_path / ".gitignore").write_bytes((ROOT / ".gcloudignore").read_bytes())
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    ignored = subprocess.check_output(["git", "check-ignore", *needed, *stray], cwd=tmp_path)
    assert ignored.decode().split() == stray
