"""Layouts as people have them: each picture gets its own label, or the layout is refused."""

import csv
import gzip
import io
import json
import tempfile
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import trainer
from tests.support import data, forms
from trainer.config import Input
from trainer.datasets.discovery import discover, index_and_check
from trainer.datasets.labels.classes import imagenet_classes
from trainer.datasets.source import Request
from trainer.errors import UsageError


def picture(number):
    return data.encode(Image.new("RGB", (8 + number, 9), (number % 256, 99, 7)))


def indexed(root, **options):
    options = Input(data_dir=str(root), **options)
    return index_and_check(discover(options.data_dir, options), Request(options))


def labels(images):
    """For each split, the class of each picture by its number."""
    images.require()
    return {
        name: {
            Image.open(io.BytesIO(sample.content)).width - 8: images.classes[sample.label]
            for part in split.parts()
            for sample in part.samples()
        }
        for name, split in images.splits.items()
    }


def build(root, files):
    """A number stands for that picture."""
    for name, content in files.items():
        content = picture(content) if isinstance(content, int) else content
        data.write(root / name, content.encode() if isinstance(content, str) else content)
    return root


def table(rows, delimiter=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode(encoding)


# Each writes {split: {picture: class}}. `order` is the writer's own numbering of the classes.
def in_folders(train, validation):
    return lambda truth, order: {
        f"{folder}/{name}/{n}.jpg": n
        for folder, split in ((train, "train"), (validation, "validation"))
        for n, name in truth[split].items()
    }


def pictures_in(truth, train, validation):
    folders = {"train": train, "validation": validation}
    return {f"{folders[split]}/im {n}.jpg": n for split in truth for n in truth[split]}


def flat_with_tables(delimiter, encoding):
    return lambda truth, order: (
        pictures_in(truth, "train", "val")
        | {
            f"{split}_labels.csv": table(
                [
                    ["", "note", "File", "Label"],
                    *([n, ("", "a; b")[n % 2], f"im {n}.jpg", c] for n, c in own.items()),
                ],
                delimiter,
                encoding,
            )
            for split, own in truth.items()
        }
    )


def numbered_by_the_training_list(truth, order):
    train = {f"{name}/{n}.jpg": n for n, name in truth["train"].items()}
    return (
        {f"train/{name}": n for name, n in train.items()}
        | {f"val/{n}.jpg": n for n in truth["validation"]}
        | {
            "meta/train.txt": "".join(
                f"{f} {order.index(truth['train'][n]) + 1}\n" for f, n in train.items()
            )
        }
        | {
            "meta/val.txt": "".join(
                f"{n}.jpg {order.index(c) + 1}\n" for n, c in truth["validation"].items()
            )
        }
    )


def lists_of_numbers(truth, order):
    lists = {
        f"{split}.txt": "".join(f"images\\im {n}.jpg {order.index(c)}\r\n" for n, c in own.items())
        for split, own in truth.items()
    }
    return pictures_in(truth, "images", "images") | lists | {"classes.json": json.dumps(order)}


def one_list_of_ids(truth, order):
    rows = [[f"im {n}", c, split[:5]] for split, own in truth.items() for n, c in own.items()]
    return pictures_in(truth, "a/b", "a/b") | {
        "metadata.csv": table([["id", "kind", "split"], *rows])
    }


def json_lines(truth, order):
    return pictures_in(truth, "train", "val") | {
        f"{folder}/info.jsonl": "".join(
            json.dumps({"file_name": f"im {n}.jpg", "about": {"label": c}}) + "\n"
            for n, c in truth[split].items()
        )
        for split, folder in (("train", "train"), ("validation", "val"))
    }


def one_hot(truth, order):
    rows = (
        [f"im {n}", split, *(float(name == c) for name in order)]
        for split, own in truth.items()
        for n, c in own.items()
    )
    return pictures_in(truth, "pics", "pics") | {"truth.csv": table([["x", "set", *order], *rows])}


def floats_and_marks(truth, order):
    rows = {s: [f"p/im {n}.jpg\t{order.index(c):e}\n" for n, c in truth[s].items()] for s in truth}
    rows["train"] += [f"p/{n}.jpg\t{mark}\n" for n, mark in enumerate(["nan", "-1.0", "N/A"])]
    return (
        pictures_in(truth, "p", "p")
        | {f"p/{n}.jpg": 70 + n for n in range(3)}
        | {f"my_{split}_images.txt": "".join(own) for split, own in rows.items()}
        | {"classes.json": json.dumps(order)}
    )


def with_masks_and_decomposed_accents(truth, order):
    files = in_folders("train", "val")(truth, order)
    files = {unicodedata.normalize("NFD", k) if k[0] == "v" else k: n for k, n in files.items()}
    return files | {name.replace(".jpg", "_mask.png"): 80 for name in files}


def framed(examples):
    with tempfile.TemporaryDirectory() as scratch:
        data.write_records(Path(scratch, "shard"), map(data.example, examples))
        return Path(scratch, "shard").read_bytes()


def records(name, pack=bytes, with_text=False):
    def write(truth, order):
        shards = {
            name.format(split): pack(
                framed(
                    {"image/encoded": picture(n), "image/class/label": order.index(c)}
                    | ({"image/class/text": c} if with_text else {})
                    for n, c in own.items()
                )
            )
            for split, own in truth.items()
        }
        return shards | (
            {} if with_text else {"labels.txt": "".join(f"{n}:{c}\n" for n, c in enumerate(order))}
        )

    return write


def tfds(truth, order):
    return {"pets/1.0.0/label.labels.txt": "\n".join(order)} | {
        f"pets/1.0.0/pets-{split[:5].replace('valid', 'val')}.tfrecord-00000-of-00001": framed(
            {"image": picture(n), "label": order.index(c)} for n, c in own.items()
        )
        for split, own in truth.items()
    }


def parquet_file(numbers, stored, names=None):
    features = {"img": {"_type": "Image"}, "fine": {"_type": "ClassLabel", "names": names}}
    about = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    columns = {"img": [{"bytes": picture(n), "path": None} for n in numbers], "fine": stored}
    pq.write_table(pa.table(columns, metadata=about), content := io.BytesIO())
    return content.getvalue()


def parquet(train, validation, as_words):
    return lambda truth, order: {
        file: parquet_file(own, list(own.values()))
        if as_words
        else parquet_file(own, [order.index(c) for c in own.values()], order)
        for file, own in ((train, truth["train"]), (validation, truth["validation"]))
    }


def webdataset(name, mode):
    return lambda truth, order: (
        {"classnames.txt": "\n".join(order)}
        | {
            name.format(split): forms.tar(
                (
                    m
                    for n, c in own.items()
                    for m in ((f"{n}.cls", b"%d" % order.index(c)), (f"{n}.jpg", picture(n)))
                ),
                mode,
            )
            for split, own in truth.items()
        }
    )


WRITERS = [
    in_folders("train", "test"),
    in_folders("archive/seg_train/seg_train", "archive/seg_test/seg_test"),
    in_folders("TrainingSet", "val_images"),
    flat_with_tables(",", "utf-8-sig"),
    flat_with_tables(";", "cp1252"),
    flat_with_tables("\t", "utf-16"),
    numbered_by_the_training_list,
    lists_of_numbers,
    one_list_of_ids,
    json_lines,
    one_hot,
    floats_and_marks,
    with_masks_and_decomposed_accents,
    records("pets_{}_00000-of-00001.tfrecord"),
    records("{}-00000-of-00001.gz", gzip.compress, with_text=True),
    records("{}/part-0.tfrec"),
    tfds,
    parquet(
        "data/train-00000-of-00001-ab12.parquet", "data/dev-00000-of-00001-ab12.parquet", False
    ),
    parquet("default/train/0000.parquet", "default/test/0000.parquet", True),
    webdataset("{}/0.tar", "w"),
    webdataset("pets-{}-000000.tar.gz", "w:gz"),
]
NAMES = [
    "cat",
    "Cat food",
    "a;b",
    "a|b",
    "ladies'",
    '12" disc',
    "crème",
    "tench, fish",
    "7 up",
    "=1+1",
]


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True),
    st.randoms(use_true_random=False),
)
def test_one_set_gets_the_same_labels_in_every_format_and_spelling(order, random):
    splits = [order + random.choices(order, k=random.randrange(5)) for _ in range(2)]
    numbers = iter(random.sample(range(60), 20))
    truth = {
        s: {next(numbers): c for c in own}
        for s, own in zip(("train", "validation"), splits, strict=True)
    }
    for number, writer in enumerate(WRITERS):
        with tempfile.TemporaryDirectory() as scratch:
            root = build(Path(scratch, "source"), writer(truth, order))
            images = indexed(root)
            assert (number, images.classes, labels(images)) == (number, sorted(order), truth)
            if images.table:
                listed = Path(scratch, "list.csv")
                trainer.verify(trainer.load_config([], {"Input.data_dir": root}), list_file=listed)
                assert (number, labels(indexed(listed))) == (number, truth)
            trainer.prepare(root, Path(scratch, "prepared"))
            assert (number, labels(indexed(Path(scratch, "prepared")))) == (number, truth)


PETS = {"train/cat/a.jpg": 0, "train/dog/b.jpg": 1, "val/x.jpg": 2, "val/y.jpg": 3}
LOOSE = {f"images/{n}.jpg": n for n in range(4)}
RIGHT = {"train": {0: "cat", 1: "dog"}, "validation": {2: "dog", 3: "cat"}}
LISTS = LOOSE | {"train.csv": "0.jpg,cat\n1.jpg,dog", "val.csv": "2.jpg,dog\n3.jpg,cat"}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (PETS | {"val.csv": "file,first_guess,label\nx.jpg,,dog\ny.jpg,dog,cat"}, {}),
        (PETS | {"val.csv": "file,guess,label\nx.jpg,cat,1\ny.jpg,cat,0"}, {"label_base": 0}),
        (PETS | {"labels.csv": "train/x.jpg,cat\nval/x.jpg,dog\nval/y.jpg,cat"}, {}),
        (PETS | {"val.txt": "x.jpg 1\ny.jpg 2", "classes.txt": "dog\ncat"}, {}),
        (PETS | {"val.txt": "x.jpg 5\ny.jpg 9", "mine": "cat 9\ndog 5"}, {"class_list": "mine"}),
        (PETS | {"val.csv": "f,one,two\nx.jpg,cat,dog\ny.jpg,cat,cat"}, {"label_column": "TWO"}),
        (
            PETS | {"val.csv": "x.jpg,y.jpg,cat\ny.jpg,x.jpg,dog"},
            {"image_column": 2, "label_column": 3},
        ),
        (
            PETS | {"mine.csv": "val/x.jpg,dog\nval/y.jpg,cat", "val/z.jpg": 9},
            {"validation_path": "mine.csv"},
        ),
        (LISTS | {"val.csv": "/home/old/images/2.jpg,dog\nC:\\x\\images\\3.JPG,Cat"}, {}),
        (
            {"p/cat/0.jpg": 0, "p/dog/1.jpg": 1, "p/dog/2.jpg": 2, "p/cat/3.jpg": 3}
            | {"meta/train.txt": "cat/0\ndog/1", "meta/test.txt": "dog/2\ncat/3"},
            {},
        ),
        (
            {"one/cat/0.jpg": 0, "one/dog/1.jpg": 1, "two/dog/2.jpg": 2, "two/cat/3.jpg": 3},
            {"train_path": "one", "validation_path": "two"},
        ),
        (
            {"cat/0.jpg": 0, "dog/1.jpg": 1, "held/dog/2.jpg": 2, "held/cat/3.jpg": 3},
            {"train_path": ".", "validation_path": "held"},
        ),
        (
            {
                "a.parquet": parquet_file([0, 1], ["cat", "dog"]),
                "b.parquet": parquet_file([2, 3], ["dog", "cat"]),
            },
            {"train_path": "a.*", "validation_path": "b.parquet"},
        ),
        (
            {
                "train-00000-of-00001.parquet": parquet_file([0, 1], ["cat", "dog"]),
                "train_5shot-00000-of-00001.parquet": parquet_file([7], ["cat"]),
                "validation-00000-of-00001.parquet": parquet_file([2, 3], ["dog", "cat"]),
                "val_2-00000-of-00001.parquet": parquet_file([8], ["cat"]),
            },
            {},
        ),
    ],
)
def test_what_the_data_or_the_user_says_decides(tmp_path, files, options):
    assert labels(indexed(build(tmp_path, files), **options)) == RIGHT


def test_data_dir_may_name_the_list(tmp_path):
    assert labels(indexed(build(tmp_path, LISTS) / "train.csv")) == RIGHT
    build(tmp_path, {"mine.csv": "".join(f"images/{n}.jpg,{n % 2}\n" for n in range(4))})
    held = labels(indexed(tmp_path / "mine.csv", holdout_fraction=0.5))
    assert held["train"] | held["validation"] == {0: "0", 1: "1", 2: "0", 3: "1"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PETS | {"val.csv": "x.jpg,\ny.jpg,cat"}, "no label for x"),
        (PETS | {"val.csv": 'x.jpg,"dog\ny.jpg,cat'}, "Close every quote"),
        (PETS | {"val.csv": "file,label\nx.jpg,dog,big\ny.jpg,cat"}, "more cells"),
        (
            PETS
            | {
                "val.txt": "x.jpg 0\ny.jpg 1",
                "classes.txt": "dog\ncat",
                "train.txt": "a.jpg 0\nb.jpg 1",
            },
            "is number",
        ),
        (PETS | {"val.txt": "x.jpg 0\ny.jpg 1", "classes.txt": "Hund\nKatze"}, "not the training"),
        (
            PETS | {"val.csv": "x.jpg,dog\ny.jpg,cat", "train.csv": "a.jpg,dog\nb.jpg,dog"},
            "another class",
        ),
        (LISTS | {"train.csv": "9.jpg,cat\n0.jpg,cat\n1.jpg,dog"}, "not in .*9.jpg"),
        (LISTS | {"train.csv": "9,cat\n0,cat\n1,dog"}, "not in .*: 9"),
        (LISTS | {"other/1.jpg": 7}, "may be any of"),
        (LOOSE, "have no labels"),
        ({"train/cat/a.jpg": 0, "val/cat/b.jpg": 1}, "single class"),
        ({"train/a.jpg": 0, "test/b.jpg": 1}, "have no labels"),
        (
            {f"{c}/{t}/a.jpg": 0 for c in ("bus", "train") for t in ("day", "night")},
            "a class beside bus",
        ),
        ({"x-train.array_record-00000-of-00001": b""}, "array_record format"),
        (
            {"train-00000-of-00001": framed([{"image": picture(0), "a": 1, "b": 2}])},
            "features .*label_column",
        ),
        (
            {"train-00000-of-00001": b"\0\0\0\0\0\1\0\0" + bytes.fromhex("aa3d6be4")},
            "1 GiB at most",
        ),
    ],
)
def test_doubt_is_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        labels(indexed(build(tmp_path, files)))


SOUND = {
    f"{s}/{c}/{n}.jpg": n for n, (s, c) in enumerate((s, c) for s in ("train", "val") for c in "ab")
}


@pytest.mark.parametrize(
    ("files", "note"),
    [
        (SOUND | {"train/a/copy.jpg": 2}, "that are copies of validation images: a/copy.jpg"),
        (SOUND | {f"train/a/more{n}.jpg": n for n in range(10, 19)}, "a has 10 images and b has 1"),
        (SOUND | {"train/test/x.jpg": 8, "val/test/x.jpg": 9}, "named like splits: test"),
        (SOUND | {"new_labels.csv": "7.jpg,b"}, "do not come from new_labels.csv"),
        ({k.replace("val/", "test/"): n for k, n in SOUND.items()}, "test split (test) serves"),
        (
            {k.replace(".jpg", "/x.jpg"): n for k, n in SOUND.items()} | {"train/a/y/x.jpg": 9},
            "class_depth = 2",
        ),
    ],
)
def test_what_may_spoil_a_result_is_said_by_verify_and_in_the_plan(tmp_path, files, note):
    config = trainer.load_config([], {"Input.data_dir": build(tmp_path / "odd", files)})
    assert note in " ".join(trainer.verify(config)["warnings"])
    assert note in " ".join(indexed(tmp_path / "odd").describe().notes)
    assert indexed(build(tmp_path / "sound", SOUND)).notes == []


def test_shards_of_few_classes_each_are_noticed_though_shuffled_within(tmp_path):
    for split, first in (("train", 0), ("validation", 60)):
        samples = [(picture(first + n), n // 20 * 4 + n % 4) for n in range(60)]
        data.write_shards(tmp_path, split, samples, [20] * 3, classes=None)
    assert "holds few of the classes" in indexed(tmp_path, shuffle_buffer=16).notes[0]


def test_links_bring_no_validation_image_into_training(tmp_path):
    build(tmp_path, SOUND)
    (tmp_path / "train/a/up").symlink_to("../..")
    (tmp_path / "train/b/more").symlink_to("../../val/b")
    (tmp_path / "train/c").symlink_to(tmp_path / ".disk")
    assert labels(indexed(tmp_path))["train"] == {0: "a", 1: "b"}
    build(tmp_path, {".disk/x.jpg": 9})
    assert labels(indexed(tmp_path))["train"][9] == "c", "a disk that is mounted later"


def test_numbers_are_imagenets_only_on_evidence(tmp_path):
    ids = imagenet_classes()[100::100]

    def scored_as(**features):
        examples = (
            {"image/encoded": picture(n), "image/class/label": n + 1}
            | {k: v.format(ids[n]) for k, v in features.items()}
            for n in range(9)
        )
        root = build(
            tmp_path / str(len(list(tmp_path.iterdir()))),
            {"validation-00000-of-00001": framed(examples)},
        )
        return list(labels(indexed(root).for_model(imagenet_classes()))["validation"].values())

    assert scored_as(**{"image/class/text": "{}"}) == ids
    assert scored_as(**{"image/filename": "{}_7.JPEG"}) == ids
    with pytest.raises(UsageError, match="Input.class_list = 'imagenet'"):
        scored_as()
    root = build(tmp_path / "dogs", {f"val/{c}-Some_dog/a.jpg": n for n, c in enumerate(ids)})
    assert list(labels(indexed(root).for_model(imagenet_classes()))["validation"].values()) == ids


def test_a_name_in_latin_1_is_prepared(tmp_path):
    root = build(
        tmp_path / "in",
        {k.replace("/a/", "/cr\udce8me/"): n for k, n in SOUND.items()}
        | {"train/b/\udce9.doc": b""},
    )
    assert trainer.prepare(root, tmp_path / "out")["classes"] == ["b", "crème"]


@pytest.mark.parametrize("decoded", [False, True])
def test_prepare_mends_its_files_and_names_a_changed_source(tmp_path, decoded):
    root, out = data.class_folders(tmp_path / "in"), tmp_path / "out"
    trainer.prepare(root, out, decoded=decoded)
    before = {path: path.read_bytes() for path in out.iterdir()}
    next(out.glob("train-*")).unlink()
    shard = next(out.glob("validation-*"))
    shard.write_bytes(before[shard][::-1])
    trainer.prepare(root, out, decoded=decoded)
    victim = sorted((root / "train/green").iterdir())[3]
    victim.write_bytes(picture(0))
    with pytest.raises(UsageError, match=f"differs from its source: green/{victim.name}"):
        trainer.prepare(root, out, decoded=decoded)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
