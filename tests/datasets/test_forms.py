import json
import re
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import trainer
from tests.support import data, forms, runs
from trainer.config import Input
from trainer.datasets.discovery import discover, open_images
from trainer.datasets.labels.classes import imagenet_classes
from trainer.datasets.prepare.convert import Options, prepare
from trainer.datasets.source import Request
from trainer.datasets.verify import verify
from trainer.errors import UsageError
from trainer.monitor import Monitor
from trainer.pipeline.readers import create_reader

EXPECTED = {
    split: {content: forms.CLASSES.index(wnid) for _, content, wnid in samples}
    for split, samples in forms.SPLITS.items()
}


def opened(root, splits=("train", "validation"), **options):
    return open_images(discover(str(root)), Request(Input(**options), splits))


def through_pipeline(images, name):
    split = images.splits[name]
    read = create_reader(split).in_order(0, split.images).map(create_reader(split).loader())
    return {sample["encoded"]: sample["label"] for sample in read.as_numpy_iterator()}


def records(folder, split):
    stored = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{folder}/{split}-*")))
    return [tf.train.Example.FromString(r).features.feature for r in stored.as_numpy_iterator()]


def name_of(form):
    return form.__name__


def stated(form):
    """Two forms hold bare numbers, which are ImageNet's only if the user says so."""
    return {
        forms.classic_without_synsets: {"class_list": "imagenet", "label_base": 1},
        forms.parquet: {"class_list": "imagenet"},
    }.get(form, {})


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("form", forms.IN_PLACE, ids=name_of)
def test_read_in_place_from_a_parent_folder(tmp_path, form, remote):
    form(tmp_path / "downloads" / "imagenet")
    before = sorted(tmp_path.rglob("*"))
    root = data.copy_to(tmp_path, f"ram://{uuid.uuid4().hex}") if remote else tmp_path
    images = opened(root, **stated(form))
    assert images.classes == forms.CLASSES
    assert {split: through_pipeline(images, split) for split in EXPECTED} == EXPECTED
    against_imagenet = through_pipeline(images.for_model(imagenet_classes()), "validation")
    assert against_imagenet == {x: forms.LABEL[wnid] for _, x, wnid in forms.VALIDATION}
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("form", forms.PACKED, ids=name_of)
def test_packed_forms_print_the_prepare_command(tmp_path, form):
    form(tmp_path / "my data")
    with pytest.raises(UsageError, match=f"resnet-trainer prepare '{tmp_path}/my data"):
        runs.train(tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("form", forms.IN_PLACE + forms.PACKED, ids=name_of)
def test_verify_and_prepare_agree_in_every_form(tmp_path, form):
    form(tmp_path / "source")
    options = Options(input=Input(**stated(form)))
    prepare(str(tmp_path / "source"), str(tmp_path / "shards"), options, Monitor())
    for split, expected in EXPECTED.items():
        stored = {
            r["image/encoded"].bytes_list.value[0]: r["image/class/label"].int64_list.value[0] - 1
            for r in records(tmp_path / "shards", split)
        }
        assert stored == expected
    for folder, settings in (("source", stated(form)), ("shards", {})):
        found = verify(Input(data_dir=str(tmp_path / folder), **settings), Monitor())
        assert (found["classes"], found["problems"]) == (forms.CLASSES, [])
        assert found["splits"]["train"] == {
            "images": 9,
            "per_class": dict.fromkeys(forms.CLASSES, 3),
        }
        assert "9 of full ImageNet's 1,281,167" in " ".join(found["warnings"])


@pytest.mark.parametrize(
    ("form", "in_train"), [(forms.kaggle, 2), (forms.tiny_imagenet, 3), (forms.classic, 9)]
)
def test_prepare_keeps_boxes_even_when_shrinking(tmp_path, form, in_train):
    form(tmp_path / "source")
    prepare(str(tmp_path / "source"), str(tmp_path / "shards"), Options(short_side=5), Monitor())
    for split, count in (("train", in_train), ("validation", 3)):
        boxed = [r for r in records(tmp_path / "shards", split) if "image/object/bbox/xmin" in r]
        assert len(boxed) == count
        for record in boxed:
            sides = ("xmin", "ymin", "xmax", "ymax")
            first = [record[f"image/object/bbox/{side}"].float_list.value[0] for side in sides]
            assert first == pytest.approx([0.25, 0.2, 0.75, 0.8])
            assert tf.io.decode_jpeg(record["image/encoded"].bytes_list.value[0]).shape == (5, 8, 3)


def validation_classes(root, **options):
    images = opened(root, **options)
    return [images.classes[label] for label in images.splits["validation"].labels]


A, B, C = forms.CLASSES
NAMES = [name for name, _, _ in forms.VALIDATION]
TABLE = f"{NAMES[2]},{A}\n{NAMES[0]},{B}\n{NAMES[1]},{C}\n"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("val_labels.csv", TABLE),
        ("val/Labels.CSV", "\ufeffMy labels\r\n\r\nfile;class\r\n;\r\n" + TABLE.replace(",", ";")),
        ("val_labels.csv", TABLE.upper().replace(".JPEG", "")),
        ("val_labels.csv", re.sub(r"(.*),(.*)", r'"\2", "val/\1"', TABLE)),
        ("val_labels.csv", re.sub(r"(.+)", r"7,\1", TABLE)),
        ("val.txt", f"{NAMES[0]} 1\n{NAMES[1]} 2\n{NAMES[2]} 0\n"),
        ("imagenet_2012_validation_synset_labels.txt", f"Labels\n{B}\n\n{C}\r\n{A}"),
    ],
)
def test_a_label_file_beats_the_standard_list(tmp_path, file, text):
    forms.flat(tmp_path)
    (tmp_path / file).write_text(text, newline="")
    assert validation_classes(tmp_path, label_base=0 if file == "val.txt" else None) == [B, C, A]


def test_a_devkit_beats_the_standard_list_and_needs_its_map(tmp_path):
    forms.flat(tmp_path)
    for name, content in forms.devkit_files(ids=(171, 361, 490)):
        path = data.write(tmp_path / name, content)
    assert validation_classes(tmp_path) == [B, C, A]
    path.with_name("meta.mat").unlink()
    with pytest.raises(UsageError, match="lacks meta.mat"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{NAMES[0]},{A}\n", "no label for ilsvrc2012_val_00000002"),
        (TABLE + f"{NAMES[0]},{A}\n", "as both"),
        ("2\n3\n1\n", "may count from 0, count from 1 or be devkit ids.*Input.label_base"),
        (f"{A}\n{B}\n", "2 labels for 3 images"),
        (TABLE.replace(A, "n00000000"), "train split .* has no image of n00000000"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, text, message):
    forms.flat(tmp_path)
    (tmp_path / "val_labels.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path)


def test_a_flat_folder_without_labels_is_not_one_class(tmp_path):
    forms.tiny_imagenet(tmp_path)
    (tmp_path / "val/val_annotations.txt").unlink()
    with pytest.raises(UsageError, match="have no labels.*val_labels.csv"):
        opened(tmp_path)


def test_two_data_sets_are_not_chosen_between(tmp_path):
    forms.flat(tmp_path / "a")
    forms.tfds(tmp_path / "b")
    with pytest.raises(UsageError, match="several data sets"):
        opened(tmp_path)


@pytest.mark.parametrize("keep", [1024, 3000, 12_000])
def test_a_cut_archive_is_not_taken_for_a_smaller_one(tmp_path, keep):
    forms.archives(tmp_path)
    path = tmp_path / "ILSVRC2012_img_train.tar"
    path.write_bytes(path.read_bytes()[: keep if keep < 12_000 else 512 + 10_240])
    [problem] = verify(Input(data_dir=str(tmp_path)), Monitor())["problems"]
    assert f"{path} is damaged or cut short" in problem


def test_odd_paths_clutter_links_and_numbered_classes(tmp_path):
    root = tmp_path / "é [x]*?"
    names = ("0/a b.JPG", "1/[é]*.Png", "2/deep/er.jpeg", "10/\udcff.webp")
    for split, green in (("VAL", 1), ("Train", 2)):
        own = {name: data.solid((number, green, 3)) for number, name in enumerate(names)}
        picture = own[names[2]]
        for name, content in own.items():
            data.write(root / split / name, content)
        for copy in "ab":
            data.write(root / f".elsewhere/{split}/{copy}.jpg", data.solid((9, green, 3)))
        for clutter in ("0/.DS_Store", "0/._a.jpg", "1/Thumbs.db", "__MACOSX/a.jpg", "2/notes.txt"):
            data.write(root / split / clutter, b"clutter")
        data.write(root / split / ".ipynb_checkpoints/a.jpg", picture)
        (root / split / "0/link.jpg").symlink_to("a b.JPG")
        (root / split / "0/loop").symlink_to(".")
        (root / split / "11").symlink_to(f"../.elsewhere/{split}")
    images = opened(root)
    assert images.classes == ["0", "1", "2", "10", "11"]
    assert images.splits["train"].images == 7
    assert through_pipeline(images, "train").keys() == {*own.values(), data.solid((9, 2, 3))}
    assert verify(Input(data_dir=str(root)), Monitor())["problems"] == []
    data.write(root / "Train/2/deep/new.jpg", picture)
    assert opened(root).splits["train"].images == 8, "the cached listing is not stale"


def test_one_folder_with_a_held_out_fraction(tmp_path):
    classes = ["bus", "car", "train"]
    data.write_folders(tmp_path, {"photos": data.pictures(30, 0)}, classes)
    with pytest.raises(UsageError, match="--holdout_fraction"):
        opened(tmp_path)
    images = opened(tmp_path, holdout_fraction=0.2)
    train, validation = images.splits["train"], images.splits["validation"]
    assert images.classes == classes
    assert sorted(validation.labels) == [0, 0, 1, 1, 2, 2]
    assert len({*train.names, *validation.names}) == train.images + validation.images == 30

    runs.train(tmp_path / "photos", tmp_path / "run", {"Input.holdout_fraction": 0.2})
    config = trainer.load_config([], [f"Run.model_dir = '{tmp_path}/run'"])
    assert trainer.evaluate(config)["eval_images"] == 6


def test_validation_alone_is_enough_to_evaluate(tmp_path):
    forms.kaggle(tmp_path)
    images = opened(tmp_path / "ILSVRC/Data/CLS-LOC/val", ("validation",))
    assert through_pipeline(images, "validation") == EXPECTED["validation"]
    with pytest.raises(UsageError, match="does not know: n01751748"):
        images.for_model(["cat", "dog"])


def pets(root, label_file, names=("a.jpg", "b.jpg")):
    """Two validation images, of a fox and then a café cat, with the accent as macOS stores it."""
    data.write_folders(root, {"train": data.pictures(3, 0)}, ["cafe\u0301", "dog", "fox"])
    for name in names:
        data.write(root / "val" / name, data.solid((0, 0, 0)))
    (root / "val_solution.csv").write_text(label_file)
    return root


@pytest.mark.parametrize(
    "text",
    [
        "file,predicted,label\na.jpg,dog,fox\nb.jpg,dog,café",
        "file,label_id,name\na.jpg,0,fox\nb.jpg,2,café",
        "label,file,width\n2,a.jpg,48\n0,b.jpg,48",
    ],
)
def test_the_label_column_is_found(tmp_path, text):
    assert validation_classes(pets(tmp_path, text), label_base=0) == ["fox", "cafe\u0301"]


def test_an_unclear_column_or_order_is_refused(tmp_path):
    with pytest.raises(UsageError, match="which holds the labels"):
        opened(pets(tmp_path / "a", "file,one,two\na.jpg,fox,dog\nb.jpg,fox,fox"))
    root = pets(tmp_path / "b", "", ["img2.jpg", "img10.jpg"])
    (root / "val_labels.txt").write_text("fox\ndog")
    with pytest.raises(UsageError, match="order is ambiguous"):
        opened(root)


def test_nothing_is_left_out_without_a_word(tmp_path):
    pets(tmp_path, "a.jpg,fox\nb.jpg,dog\nlost.jpg,dog")
    data.write(tmp_path / "train/dog/IMG_7", data.solid((0, 0, 0)))
    (tmp_path / "train/wolf").symlink_to("nowhere")
    notes = " ".join(opened(tmp_path).notes)
    assert all(name in notes for name in ("lost.jpg", "dog/IMG_7", "wolf"))
    data.write(tmp_path / "train/bear.tar", b"")
    with pytest.raises(UsageError, match="still packed: bear.tar"):
        opened(tmp_path)


def test_splits_are_never_taken_for_classes(tmp_path):
    forms.flat(tmp_path / "data/training")
    data.write(tmp_path / "data/config/my.gin", b"")
    assert opened(tmp_path / "data").classes == forms.CLASSES
    (tmp_path / "data/training/train").rename(tmp_path / "ILSVRC2012_img_train")
    (tmp_path / "data/training/val").rename(tmp_path / "ILSVRC2012_img_val")
    assert opened(tmp_path).classes == forms.CLASSES
    data.write_folders(tmp_path / "seg", {"one": data.pictures(6, 0), "two": data.pictures(6, 0)})
    with pytest.raises(UsageError, match="holds one, two. .* If they are splits, name them"):
        opened(tmp_path / "seg", holdout_fraction=0.5)


def test_half_of_a_packed_data_set_is_refused(tmp_path):
    def problem(root):
        return verify(Input(data_dir=str(root)), Monitor())["problems"][0]

    forms.webdataset(tmp_path / "gap")
    shard = tmp_path / "gap/imagenet1k-train-0000.tar"
    data.write(shard.with_name("imagenet1k-train-0002.tar"), shard.read_bytes())
    assert "lacks the numbers 1" in problem(tmp_path / "gap")

    forms.archives(tmp_path / "mixed")
    (tmp_path / "mixed/ILSVRC2012_img_val.tar").unlink()
    data.write_folders(tmp_path / "mixed", {"val": data.pictures(3, 0)})
    assert "train split as official archives" in problem(tmp_path / "mixed")


def test_parquet_class_names(tmp_path):
    def verified(**names_of_split):
        for split, names in names_of_split.items():
            about = {"info": {"features": {"label": {"names": names}}}}
            columns = {"image": [{"bytes": data.solid((0, 0, 0))}] * 3, "label": [0, 1, 2]}
            table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
            pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
        return verify(Input(data_dir=str(tmp_path)), Monitor())

    twice = ["crane", "dog", "crane"]
    assert verified(train=twice, validation=twice)["classes"] == ["crane (0)", "crane (2)", "dog"]
    assert (
        "numbers its classes differently" in verified(validation=["dog", "cat", "x"])["problems"][0]
    )
