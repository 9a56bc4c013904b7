"""A name or a title that could be meant otherwise changes no data, and each remedy works."""

import ast
import csv
import json
import re

import numpy as np
import pytest
from PIL import Image, ImageCms

import trainer
from tests.datasets.test_layouts import build
from tests.support import data, photos
from trainer.datasets.labels.label_sets import LabelSet
from trainer.errors import UsageError

COUNT = 24
KINDS = ["dent", "rust"] * (COUNT // 2)
FLAT = {f"img/p{n}.jpg": photos.jpeg(n) for n in range(COUNT)}
BY_CLASS = {f"{KINDS[n]}/p{n}.jpg": photos.jpeg(n) for n in range(COUNT)}
SEVERAL = {"multi_label": True}


def table(header, row):
    return "\n".join([header, *(f"img/p{n}.jpg,{row(n)}" for n in range(COUNT))])


def read(root, **options):
    """The label of each picture, by its file's name."""
    settings = {"data_dir": root, "holdout_fraction": 0.25} | options
    config = trainer.load_config([], {f"Input.{key}": value for key, value in settings.items()})
    (listing := root.parent / "listing.csv").unlink(missing_ok=True)
    if problems := trainer.verify(config, list_file=listing)["problems"]:
        raise UsageError(problems[0])
    with listing.open() as file:
        return {row["path"].rpartition("/")[2]: row["label"] for row in csv.DictReader(file)}


def truth(label):
    return {f"p{n}.jpg": label(n) for n in range(COUNT)}


def flags(*titles):
    return table(f"file,{','.join(titles)}", lambda n: f"{n % 2},{n // 2 % 2},{n // 4 % 2}")


def sets_of(*titles):
    return truth(lambda n: LabelSet.of(t for bit, t in enumerate(titles) if t and n >> bit & 1))


def codes(*names):
    return FLAT | {"labels.csv": table("file,label", lambda n: names[n % 3])}


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(20_000)
ONE_READING = {
    "exponents": (codes("1E2", "10E1", "7"), truth(lambda n: ("1E2", "10E1", "7")[n % 3])),
    "zeros": (codes("1", "01", "001"), truth(lambda n: ("1", "01", "001")[n % 3])),
    "floats": (codes("1.0", "2.0", "3"), truth(lambda n: "123"[n % 3])),
    "masks of the same stem": (
        BY_CLASS | {f"{KINDS[n]}/p{n}.png": photos.mask(n) for n in range(COUNT)},
        truth(KINDS.__getitem__),
    ),
    "photographs of the same stem": (
        BY_CLASS | {"dent/p0.png": photos.png(50)},
        truth(KINDS.__getitem__) | {"p0.png": "dent"},
    ),
    "photographs named like masks": (
        BY_CLASS | {"dent/p0_gt.jpg": photos.jpeg(50), "rust/p1_mask.png": photos.png(51)},
        truth(KINDS.__getitem__) | {"p0_gt.jpg": "dent", "p1_mask.png": "rust"},
    ),
    "masks with a word of their own": (
        BY_CLASS | {f"{KINDS[n]}/p{n}_lesion.png": photos.mask(n) for n in range(COUNT)},
        truth(KINDS.__getitem__),
    ),
    "masks in a folder of the class": (
        BY_CLASS | {f"{KINDS[n]}/outlines/p{n}.png": photos.mask(n) for n in range(COUNT)},
        truth(KINDS.__getitem__),
    ),
    "a class of flat drawings": (
        BY_CLASS | {f"shipping_label/s{n}.png": photos.mask(n) for n in range(4)},
        truth(KINDS.__getitem__) | {f"s{n}.png": "shipping_label" for n in range(4)},
    ),
    "labels with a split's word": (
        codes("freight train", "night train", "toy train"),
        truth(lambda n: ("freight train", "night train", "toy train")[n % 3]),
    ),
    "a folder within each class": (
        {name.replace("/", "/Imgs/"): content for name, content in BY_CLASS.items()},
        truth(KINDS.__getitem__),
    ),
    "one large colour profile": (
        {
            name: data.encode(photos.photo(n), icc_profile=PROFILE)
            for n, name in enumerate(BY_CLASS)
        },
        truth(KINDS.__getitem__),
    ),
}


@pytest.mark.parametrize("case", ONE_READING)
def test_the_one_reading_that_fits_is_taken(tmp_path, case):
    files, expected = ONE_READING[case]
    assert read(build(tmp_path / "set", files)) == expected


ALIGNED = "\n".join(f"img/p{n}.jpg   {n % 3 / 2}    {KINDS[n]}" for n in range(COUNT))
SEVERAL_READINGS = {
    "a flag titled fold": (
        FLAT | {"labels.csv": flags("dent", "rust", "fold")},
        SEVERAL,
        [sets_of("dent", "rust", "fold"), sets_of("dent", "rust")],
    ),
    "a flag titled subject": (
        FLAT | {"labels.csv": flags("dent", "subject", "rust")},
        SEVERAL,
        [sets_of("dent", "subject", "rust"), sets_of("dent", "", "rust")],
    ),
    "a flag titled target": (
        FLAT | {"labels.csv": flags("target", "dent", "rust")},
        SEVERAL,
        [sets_of("target", "dent", "rust"), truth(lambda n: LabelSet.of([str(n % 2)]))],
    ),
    "the arms of a trial": (
        FLAT | {"labels.csv": table("file,label,group", lambda n: f"{KINDS[n]},arm {n // 12}")},
        {},
        [truth(KINDS.__getitem__)] * 2,
    ),
    "a column titled y": (
        FLAT | {"labels.csv": table("file,y,camera", lambda n: f"{n % 2},cam{n // 12}")},
        {},
        [truth(lambda n: str(n % 2)), truth(lambda n: f"cam{n // 12}")],
    ),
    "groups that cross": (
        FLAT
        | {
            "labels.csv": table(
                "file,label,group_id,patient_id", lambda n: f"{KINDS[n]},{n % 5},{n // 4}"
            )
        },
        {},
        [truth(KINDS.__getitem__)] * 2,
    ),
    "aligned columns": (
        FLAT | {"labels.txt": ALIGNED},
        {},
        [truth(lambda n: str(n % 3 / 2)), truth(KINDS.__getitem__)],
    ),
    "a folder of untagged pictures": (
        BY_CLASS | {f"no_label/u{n}.jpg": photos.jpeg(50 + n) for n in range(2)},
        {},
        [
            truth(KINDS.__getitem__),
            truth(KINDS.__getitem__) | {"u0.jpg": "no_label", "u1.jpg": "no_label"},
        ],
    ),
    "a name of two words": (
        codes("hot", "dog", "hot dog"),
        {},
        [
            truth(lambda n: LabelSet.of(("hot", "dog", "hot dog")[n % 3].split())),
            truth(lambda n: ("hot", "dog", "hot dog")[n % 3]),
        ],
    ),
}


@pytest.mark.parametrize("case", SEVERAL_READINGS)
def test_each_reading_has_a_setting_that_gives_it(tmp_path, case):
    files, options, readings = SEVERAL_READINGS[case]
    with pytest.raises(UsageError) as refusal:
        read(root := build(tmp_path / "set", files), **options)
    printed = re.findall(r"Input\.(\w+) = ('.*?'|\[.*?]|\w+)", str(refusal.value))
    settings = [{name: ast.literal_eval(value)} for name, value in printed[: len(readings)]]
    assert [read(root, **options | one) for one in settings] == readings


def splits(root, **options):
    """The split of each picture that is used, by its number."""
    read(root, **options)
    with (root.parent / "listing.csv").open() as file:
        rows = csv.DictReader(file)
        return {int(re.findall(r"\d+", row["path"])[-1]): row["split"] for row in rows}


@pytest.mark.parametrize(
    ("titles", "cells"),
    [
        ("Patient No", lambda n: n // 4),
        ("participant_id", lambda n: f"{n // 4}{'.0' * (n % 2)}"),
        ("lesion_id,patient_id", lambda n: f"L{n // 2},P{n // 4}"),
    ],
)
def test_patients_stay_on_one_side_however_the_table_has_them(tmp_path, titles, cells):
    rows = table(f"file,label,{titles}", lambda n: f"{KINDS[n]},{cells(n)}")
    found = splits(build(tmp_path / "set", FLAT | {"labels.csv": rows}))
    assert len(found) == COUNT and len({(n // 4, side) for n, side in found.items()}) == 6


@pytest.mark.parametrize(
    ("titles", "cells"),
    [
        ("is_valid", lambda n: "yes" if n < 6 else "no"),
        ("is_test", lambda n: int(n < 6)),
        ("is_training_image", lambda n: "N" if n < 6 else "Y"),
        (
            "source,split",
            lambda n: f"{'train' if n % 4 else 'val'}2017,{'val' if n < 6 else 'train'}",
        ),
        ("phase", lambda n: "val" if n < 6 else "excluded" if n == 23 else "train"),
    ],
)
def test_a_tables_own_split_is_kept(tmp_path, titles, cells):
    rows = table(f"file,label,{titles}", lambda n: f"{KINDS[n]},{cells(n)}")
    found = splits(build(tmp_path / "set", FLAT | {"labels.csv": rows}), holdout_fraction=None)
    scored = "test" if titles == "is_test" else "validation"
    assert [found[n] for n in range(23)] == [scored] * 6 + ["train"] * 17
    assert (23 in found) == (titles != "phase")


@pytest.mark.parametrize("stated", [{}, {"train_path": "train", "validation_path": "val"}])
def test_a_table_of_patients_holds_for_stated_splits_and_na_is_no_patient(tmp_path, stated):
    names = [f"{'val' if n < 6 else 'train'}/{name}" for n, name in enumerate(BY_CLASS)]
    rows = [f"{name},{n % 20 if n % 20 < 2 else 'NA'}" for n, name in enumerate(names)]
    files = dict(zip(names, BY_CLASS.values(), strict=True))
    root = build(tmp_path / "set", files | {"metadata.csv": "\n".join(["file,patient_id", *rows])})
    assert set(range(COUNT)) - set(splits(root, holdout_fraction=None, **stated)) == {20, 21}


def test_our_own_sheet_and_list_can_lie_in_the_data(tmp_path):
    root = build(tmp_path / "set", BY_CLASS)
    config = trainer.load_config([], {"Input.data_dir": root, "Input.holdout_fraction": 0.25})
    trainer.verify(config, contact_sheet=root / "sheet.jpg", list_file=root / "pictures.csv")
    with pytest.raises(UsageError, match=r"Input.ignore_files = \['pictures.csv'\]"):
        read(root)
    assert read(root, ignore_files=["pictures.csv"]) == truth(KINDS.__getitem__)


def test_nested_labels_are_refused_with_a_remedy_that_works(tmp_path):
    tasks = [
        {"data": {"image": f"p{n}.jpg"}, "annotations": [{"result": [{"choices": [kind]}]}]}
        for n, kind in enumerate(KINDS)
    ]
    root = build(tmp_path / "set", FLAT | {"project.json": json.dumps(tasks)})
    with pytest.raises(UsageError, match="Export it as CSV") as refusal:
        read(root)
    assert "label_column" not in str(refusal.value).partition("To say outright")[0]
    (root / "project.json").unlink()
    build(root, {"project.csv": table("image,choice", KINDS.__getitem__)})
    assert read(root) == truth(KINDS.__getitem__)


def test_a_rare_label_keeps_a_training_picture(tmp_path):
    tags = table("file,tags", lambda n: f"{KINDS[n]}{';rare' * (n < 2)}")
    settings = {"Input.data_dir": build(tmp_path, FLAT | {"x.csv": tags})}
    settings |= {"Input.multi_label": True, "Input.holdout_fraction": 0.9}
    found = trainer.verify(trainer.load_config([], settings))
    assert found["splits"]["train"]["per_class"]["rare"] == 1


def test_a_hot_pixel_does_not_stretch_the_range(tmp_path):
    scans = [np.asarray(photos.photo(n).convert("L"), np.uint16) * 4 for n in range(8)]
    scans[0][5, 5] = 65535
    files = {f"{KINDS[n]}/{n}.png": data.encode(scan, "PNG") for n, scan in enumerate(scans)}
    settings = {"Input.data_dir": build(tmp_path / "set", files), "Input.holdout_fraction": 0.25}
    trainer.verify(trainer.load_config([], settings), contact_sheet=tmp_path / "sheet.png")
    tile = np.asarray(Image.open(tmp_path / "sheet.png").convert("L"))[40:140, 10:120]
    assert tile.max() - tile.min() > 150
