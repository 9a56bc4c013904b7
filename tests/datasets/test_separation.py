"""Which pictures are held out, and how copies and groups are kept on one side."""

import collections
import csv
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainer
from tests.support import data
from trainer.datasets.discovery import discover, open_images
from trainer.datasets.separation import choose_held_out, find_units
from trainer.datasets.source import Request
from trainer.errors import UsageError
from trainer.records.pictures import ROW

HOLDOUT = {"Input.holdout_fraction": 0.25}


def opened(root, settings=None):
    options = trainer.load_config([], {"Input.data_dir": root} | (settings or {})).input
    return open_images(discover(options.data_dir, options), Request(options))


def contents(images, split):
    return [one.content for part in images.splits[split].parts() for one in part.samples()]


def write_table(root, rows, titles=("path", "label", "patient_id")):
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([titles, *rows])
    return root / "labels.csv"


def three_views_of_each(root, count=72):
    """Returns the rows of their table, and each picture's object."""
    rows, objects = [], {}
    for number, (content, label) in enumerate(sorted(data.pictures(count, 3), key=lambda s: s[1])):
        data.write(root / f"images/{number}.jpg", content)
        rows.append([f"images/{number}.jpg", data.CLASSES[label], f"object {number // 3}"])
        objects[content] = number // 3
    return rows, objects


def test_names_and_places_play_no_part_in_the_holdout(tmp_path):
    pictures = list(data.pictures(48, 0))
    first = opened(data.write_folders(tmp_path / "a", {"": pictures}), HOLDOUT)
    other = opened(data.write_folders(tmp_path / "b", {"": pictures[::-1]}, "xyz"), HOLDOUT)
    assert first.per_class == {"train": [12] * 3, "validation": [4] * 3}
    assert set(contents(first, "validation")) == set(contents(other, "validation"))


def test_copies_stay_on_one_side_of_a_holdout(tmp_path):
    images = opened(data.write_folders(tmp_path, {"": list(data.pictures(24, 0)) * 2}), HOLDOUT)
    assert len(contents(images, "validation")) == 12
    assert not set(contents(images, "validation")) & set(contents(images, "train"))


@pytest.mark.parametrize(
    ("title", "settings", "is_kept_whole"),
    [
        ("group", {}, True),
        ("Patient ID", {}, True),
        ("specimen", {"Input.group_column": "specimen"}, True),
        ("group", {"Input.group_column": None, "Input.label_column": "label"}, False),
    ],
)
def test_a_group_stays_on_one_side(tmp_path, title, settings, is_kept_whole):
    rows, objects = three_views_of_each(tmp_path)
    images = opened(write_table(tmp_path, rows, ("path", "label", title)), HOLDOUT | settings)
    trained, held = ({objects[x] for x in contents(images, s)} for s in ("train", "validation"))
    assert trained.isdisjoint(held) == is_kept_whole
    assert images.per_class["validation"] == [6, 6, 6]


def test_given_splits_lose_the_training_pictures_of_a_validated_group(tmp_path):
    rows, objects = three_views_of_each(tmp_path)
    titles = ("path", "label", "subject", "split")
    few = [[*row, "train" if n % 12 else "val"] for n, row in enumerate(rows)]
    images = opened(write_table(tmp_path, few, titles))
    assert {objects[x] for x in contents(images, "train")} == {n for n in range(24) if n % 4}
    assert "leaves out 12 images that are in the validation images' groups" in " ".join(
        images.notes
    )

    at_random = [[*row, "train" if n % 3 else "val"] for n, row in enumerate(rows)]
    with pytest.raises(UsageError, match="48 of the 48 training pictures .* Divide the data by"):
        opened(write_table(tmp_path, at_random, titles))


@pytest.mark.parametrize("form", ["folders", "shards", "prepared", "decoded"])
def test_training_copies_of_validation_pictures_are_left_out(tmp_path, form):
    own, validation = list(data.pictures(30, 0)), list(data.pictures(12, 1))
    # A photo library has tagged one of the copies.
    content, label = validation[4]
    tagged = (content[:2] + b"\xff\xfe\x00\x07five*" + content[2:], label)
    train, root = [*own[:7], *validation[:4], *own[7:], tagged], tmp_path / "data"
    if form == "shards":
        data.write_shards(root, "train", train, [9, 26])
        data.write_shards(root, "validation", validation, [12])
    else:
        data.write_folders(root, {"train": train, "val": validation})
    if form in ("prepared", "decoded"):
        trainer.prepare(root, root := tmp_path / form, decoded=form == "decoded")

    images = opened(root)
    assert (images.splits["train"].images, images.splits["validation"].images) == (30, 12)
    assert "leaves out 5 images that are copies of validation images" in " ".join(images.notes)
    if form != "decoded":
        assert sorted(contents(images, "train")) == sorted(content for content, _ in own)


def test_a_class_that_has_only_copies_is_refused(tmp_path):
    root = data.class_folders(tmp_path, 12, 6)
    shutil.rmtree(root / "train/red")
    shutil.copytree(root / "val/red", root / "train/red")
    with pytest.raises(UsageError, match="Every training picture of red"):
        opened(root)


def test_estimate_counts_a_holdout(tmp_path):
    root = data.write_folders(tmp_path, {"": data.pictures(48, 0)})
    settings = {"Input.data_dir": root, "Recipe.batch_size": 8} | HOLDOUT
    result = trainer.estimate(trainer.load_config([], settings), "p3.8xlarge")
    assert (result["train_images"], result["validation_images"]) == (36, 12)


PICTURE = st.tuples(st.integers(0, 40), st.integers(0, 2), st.sampled_from(["", "", *"abcdef"]))


@given(st.lists(PICTURE, min_size=1, max_size=40), st.floats(0.05, 0.9), st.randoms())
def test_a_holdout_parts_no_copies_or_groups_and_empties_no_class(pictures, fraction, random):
    def sides(pictures):
        digests, labels, groups = zip(*pictures, strict=True)
        rows, none = np.zeros(len(labels), ROW), np.zeros(len(labels), bool)
        rows["pixels"], rows["group"] = np.add(digests, 1), [ord(one or "\0") for one in groups]
        units = find_units(rows, np.array(labels)).with_alike
        return choose_held_out(units, [[one] for one in labels], fraction, none, none).tolist()

    marked = list(zip(pictures, sides(pictures), strict=True))
    for (one, is_held), (other, is_too) in itertools.combinations(marked, 2):
        if one[0] == other[0] or one[2] == other[2] != "":
            assert is_held == is_too
    assert {one[1] for one, is_held in marked if not is_held} == {one[1] for one in pictures}
    random.shuffle(pictures)
    assert collections.Counter(zip(pictures, sides(pictures), strict=True)) == collections.Counter(
        marked
    )


@given(st.lists(st.integers(0, 2**64 - 1), min_size=4, max_size=60, unique=True), st.data())
def test_more_pictures_move_none_across(digests, draw):
    digests = np.array(digests, np.uint64)
    labels, count = [[n % 2] for n in range(len(digests))], draw.draw(st.integers(4, len(digests)))
    none = np.zeros(count, bool)
    before = choose_held_out(digests[:count], labels[:count], 0.3, none, none)
    was_trained, was_held = (np.pad(one, (0, len(digests) - count)) for one in (~before, before))
    after = choose_held_out(digests, labels, draw.draw(st.floats(0.05, 0.9)), was_trained, was_held)
    assert after[:count].tolist() == before.tolist()


def test_shards_can_leave_pictures_out_twice(shards):
    images = opened(shards)
    every, split = contents(images, "train"), images.splits["train"]
    images.splits["train"] = split.keep(np.arange(48) % 2 == 1).keep(np.arange(24) % 3 > 0)
    assert contents(images, "train") == [one for n, one in enumerate(every[1::2]) if n % 3]
