"""`prepare --decoded`, and what is done about files that are no longer as it wrote them."""

import collections
import io
import os
import shutil
import uuid

import numpy as np
import pytest
from PIL import Image

from tests.datasets.test_forms import name_of, opened, records
from tests.datasets.test_prepare import contents, prepared, problems
from tests.support import data, forms, runs
from trainer.config import Input
from trainer.datasets.formats import decoded
from trainer.errors import UsageError


def stored(folder, split):
    """Each image's name, pixels, label and boxes, read as docs/formats.md describes the format."""
    listed = runs.read_json(folder / "manifest.json")["splits"][split]
    index = np.load(folder / listed["index"]["name"])
    pixels = io.BytesIO(b"".join((folder / s["name"]).read_bytes() for s in listed["shards"]))
    names = index["names"].tobytes().decode().split("\0")
    boxes = np.split(index["boxes"], np.cumsum(index["box_counts"]))
    for number, (height, width) in enumerate(index["shapes"]):
        padded = -(-width // 32) * 32
        rows = np.frombuffer(pixels.read(height * padded * 3), np.uint8)
        image = rows.reshape(height, padded, 3)[:, :width]
        yield names[number], image, index["labels"][number], boxes[number]
    assert not pixels.read()


def pixels_of(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize("form", forms.IN_PLACE + forms.PACKED, ids=name_of)
def test_every_form_keeps_its_pixels_and_labels(tmp_path, form):
    form(tmp_path / "source")
    assert prepared(tmp_path / "source", tmp_path / "out", decoded=True)["format"] == "decoded"
    for split, samples in forms.SPLITS.items():
        found = {image.tobytes(): label for _, image, label, _ in stored(tmp_path / "out", split)}
        assert found == {pixels_of(x).tobytes(): forms.CLASSES.index(c) for _, x, c in samples}
    assert problems(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("form", "in_train"), [(forms.kaggle, 2), (forms.tiny_imagenet, 3), (forms.classic, 9)]
)
def test_boxes_are_kept_also_when_decoded_data_is_the_source(tmp_path, form, in_train):
    form(tmp_path / "source")
    prepared(tmp_path / "source", tmp_path / "full", decoded=True)
    prepared(tmp_path / "full", tmp_path / "small", decoded=True, short_side=5)
    prepared(tmp_path / "full", tmp_path / "shards")
    for folder, shape in (("full", (10, 16, 3)), ("small", (5, 8, 3))):
        found = list(stored(tmp_path / folder, "train"))
        assert {image.shape for _, image, _, _ in found} == {shape}
        firsts = [boxes[0] for *_, boxes in found if len(boxes)]
        np.testing.assert_allclose(firsts, [[0.2, 0.25, 0.8, 0.75]] * in_train)
    boxed = [r for r in records(tmp_path / "shards", "train") if "image/object/bbox/xmin" in r]
    assert [r["image/object/bbox/xmin"].float_list.value[0] for r in boxed] == [0.25] * in_train


def test_a_long_picture_inflates_no_other_and_the_size_is_stated_first(tmp_path, caplog):
    sizes = [(32, 20)] * 5 + [(70_000, 3), (1, 5000)]
    samples = [(data.solid((n, 0, 0), size), n % 3) for n, size in enumerate(sizes)]
    data.write_folders(tmp_path / "source", {"val": samples})
    result = prepared(tmp_path / "source", tmp_path / "out", decoded=True)
    assert result["bytes"] == 3 * (5 * 32 * 20 + 70_016 * 3 + 32 * 5000)
    assert "will take about 1.1 MB" in caplog.text


def test_too_little_space_is_refused_and_leaves_the_folder_free(folders, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        usage = collections.namedtuple("usage", "free")
        patch.setattr(shutil, "disk_usage", lambda _: usage(100_000))
        with pytest.raises(UsageError, match="needs about .* --short_side"):
            prepared(folders, tmp_path / "out", decoded=True)
        assert contents(tmp_path) == {}
        assert prepared(folders, tmp_path / "out", decoded=True, short_side=8)["bytes"] < 100_000
    with pytest.raises(UsageError, match="another prepared data set"):
        prepared(folders, tmp_path / "out", short_side=8)


def test_killed_and_resumed_gives_the_same_bytes(tmp_path, processes):
    source = data.class_folders(tmp_path / "source", train=3000)
    words = ("prepare", source, tmp_path / "killed", "--decoded", "--json")
    job = processes.command(*words)
    job.until(lambda: len(list(tmp_path.glob("killed/.preparing/train*.json"))) > 1).popen.kill()
    job.popen.wait()
    assert "only partly prepared" in problems(tmp_path / "killed")[0]
    receipts = list(tmp_path.glob("killed/.preparing/train*.json"))
    kept, spoilt = (tmp_path / "killed" / receipt.stem for receipt in receipts[:2])
    written_at = kept.stat().st_mtime_ns
    alter(spoilt)

    assert processes.command(*words).result()["splits"]["train"]["images"] == 3000
    assert kept.stat().st_mtime_ns == written_at
    prepared(source, tmp_path / "straight", decoded=True)
    assert contents(tmp_path / "killed") == contents(tmp_path / "straight")


def alter(path):
    """One byte, leaving the size and the time of modification as they were."""
    before = path.stat()
    # In place, since a file that is cut while a run has it mapped ends the process.
    np.memmap(path, mode="r+")[before.st_size // 2] ^= 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "name", ["train-00000-of-00001.pixels", "validation.index.npz", "manifest.json"]
)
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 50), alter])
def test_damage_is_named_by_verify_by_prepare_and_at_launch(folders, tmp_path, name, damage):
    prepared(folders, tmp_path / "out", decoded=True)
    path = tmp_path / "out" / name
    if damage is alter and name == "manifest.json":
        path.write_text(path.read_text().replace('"images": 48', '"images": 47'))
    else:
        damage(path)
    assert name in problems(tmp_path / "out")[0]
    with pytest.raises(UsageError, match=name):
        runs.train(tmp_path / "out", tmp_path / "run")
    if name == "manifest.json":
        with pytest.raises(UsageError, match=name if path.exists() else "holds"):
            prepared(folders, tmp_path / "out", decoded=True)
    else:
        prepared(folders, tmp_path / "out", decoded=True)
        assert problems(tmp_path / "out") == []


def test_only_a_copy_is_read_whole_at_launch_and_only_once(folders, tmp_path, monkeypatch):
    prepared(folders, tmp_path / "out", decoded=True)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    read, file_sha256 = [], decoded.file_sha256
    monkeypatch.setattr(decoded, "file_sha256", lambda path: read.append(path) or file_sha256(path))
    for folder in ("out", "copy", "copy"):
        opened(tmp_path / folder)
    assert sorted(read) == sorted(map(str, tmp_path.glob("copy/*.pixels")))


def test_a_bucket_is_written_directly_and_staged_a_split_at_a_time(folders, tmp_path):
    bucket = f"ram://{uuid.uuid4().hex}/decoded"
    prepared(folders, bucket, decoded=True)
    prepared(folders, tmp_path / "local", decoded=True)
    assert problems(bucket) == []
    staging = {"staging_dir": str(tmp_path / "staged")}
    images = opened(bucket, ("validation",), **staging)
    assert images.root.startswith(str(tmp_path / "staged"))
    assert not [name for name in os.listdir(images.root) if name.startswith("train")]
    assert opened(bucket, **staging).root == images.root
    assert contents(tmp_path / images.root) == contents(tmp_path / "local")


def test_damaged_images_are_left_out_only_when_asked(tmp_path):
    source = data.class_folders(tmp_path / "source")
    data.write(source / "train/red/cut.jpg", next(data.pictures(1, 0))[0][:-200])
    with pytest.raises(UsageError, match="cut.jpg cannot be read.*--skip_damaged"):
        prepared(source, tmp_path / "out", decoded=True)
    prepared(source, tmp_path / "out", decoded=True, input=Input(skip_damaged=True))
    images = opened(tmp_path / "out")
    assert (images.splits["train"].images, len(images.notes)) == (48, 1)
