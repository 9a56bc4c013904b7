"""A reading explains every table, or is refused with a setting that then works."""

import ast
import csv
import json
import re

import pytest

import trainer
from tests.datasets.test_layouts import build, indexed, labels
from tests.support import data, runs
from trainer.cli.main import main
from trainer.errors import UsageError

KINDS = ["dent", "fine", "rust"] * 4
TRUTH = dict(enumerate(KINDS))


def rows(header, row):
    return "\n".join([header, *(row(n, kind) for n, kind in TRUTH.items())])


def pictures(place):
    return {place(n, kind): n for n, kind in TRUTH.items()}


FLAT = pictures(lambda n, _: f"img/p{n}.jpg")
BY_CLASS = pictures(lambda n, kind: f"{kind}/p{n}.jpg")
BY_CAMERA = pictures(lambda n, _: f"cam{n % 2}/p{n}.jpg")
BY_PATIENT = pictures(lambda n, _: f"patient{n}/p{n}.jpg")


def read(root, **options):
    found = labels(indexed(root, holdout_fraction=0.25, **options))
    return found["train"] | found["validation"]


@pytest.mark.parametrize(
    "files",
    [
        FLAT | {"anything.csv": rows("a,b", lambda n, kind: f"p{n},{kind}")},
        FLAT
        | {
            "x.json": json.dumps(
                {"v": 1, "all": [{"f": f"p{n}.jpg", "tags": [k]} for n, k in TRUTH.items()]}
            )
        },
        FLAT | {"x.csv": rows("file,class", lambda n, k: f"p{n}.jpg,{k.title() if n > 8 else k}")},
        FLAT
        | {
            "x.csv": rows("Width,ClassId,File", lambda n, _: f"{n % 2},{n % 3}.0,p{n}.jpg"),
            "classes.txt": "dent\nfine\nrust",
        },
        BY_CAMERA | {"metadata.csv": rows("file,label", lambda n, k: f"cam{n % 2}/p{n}.jpg,{k}")},
        BY_CLASS | {"x.csv": rows("file,site,kind", lambda n, k: f"p{n}.jpg,s{n % 2},{k}")},
        BY_CLASS | {"x.csv": rows("file,width,taken", lambda n, _: f"p{n}.jpg,{n % 2},day {n}")},
        BY_CLASS | {"credits.csv": rows("file,by", lambda n, _: f"p{n}.jpg,person {n % 3}")},
        BY_CLASS | {"eval_results.csv": "file,score\np0.jpg,0.5\np1.jpg,0.7"},
        BY_CAMERA | {"labels.json": json.dumps({f"p{n}.jpg": k for n, k in TRUTH.items()})},
        BY_CLASS | {"unlabeled/x.jpg": 50},
        pictures(lambda n, kind: f"{kind}/{n}.jpg")
        | {f"{s}_log.csv": rows("epoch,loss", lambda n, _: f"{n},0.{n}") for s in ("train", "val")},
        BY_CLASS | {"notes.txt": 'He said "no\nmore', "counts.csv": "1,2\n3,4"},
        BY_CLASS | {f"{kind}/masks/p{n}.png": 50 for n, kind in TRUTH.items()},
        {f"images/{k}": n for k, n in BY_CLASS.items()} | {f"masks/{k}": 50 for k in BY_CLASS},
    ],
)
def test_a_table_is_known_by_its_content(tmp_path, files):
    assert read(build(tmp_path, files)) == TRUTH


def test_a_one_hot_class_may_be_named_like_a_column_of_labels(tmp_path):
    table = rows(
        "file,dent,fine,target", lambda n, _: f"p{n}," + ",".join("100"[-n % 3 :] + "100"[: -n % 3])
    )
    assert read(build(tmp_path, FLAT | {"x.csv": table})) == {
        n: kind.replace("rust", "target") for n, kind in TRUTH.items()
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            BY_CAMERA | {"x.csv": rows("id,dx,sex", lambda n, k: f"p{n},{k},{n // 6}")},
            "x.csv .*unclear which holds the labels",
        ),
        (
            BY_PATIENT | {"x.csv": rows("id,dx,age", lambda n, k: f"p{n},{k},{40 + n}")},
            "may be the folders.*x.csv",
        ),
        (
            BY_CLASS | {"x.csv": rows("id,label", lambda n, k: f"p{n},{k if n else 'rust'}")},
            "x.csv gives the label rust",
        ),
        (
            BY_CAMERA | {"review.csv": rows("id,label", lambda n, k: f"p{n},{k}")},
            "may be the folders.*review.csv",
        ),
        (BY_CLASS | {"split.txt": rows("", lambda n, _: f"{n + 1} {n % 2}")}, "split.txt may hold"),
        (
            FLAT
            | {
                f"{name}.csv": rows(
                    "f,label", lambda n, k, name=name: f"p{n},{k if n or name == 'a' else 'fine'}"
                )
                for name in "ab"
            },
            "a.csv and .*b.csv give different labels to img/p0",
        ),
    ],
)
def test_doubt_is_refused_and_the_first_remedy_works(tmp_path, files, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read(build(tmp_path, files))
    name, value = re.search(r"Input\.(\w+) = ('.*?'|\[.*?])", str(refusal.value)).groups()
    assert (
        read(tmp_path, **{name: tuple(v) if isinstance(v := ast.literal_eval(value), list) else v})
        == TRUTH
    )


@pytest.mark.parametrize(
    "table",
    [
        rows("f,tags", lambda n, kind: f"p{n},{kind} {['old', 'new'][n % 2]}"),
        rows("f,label", lambda n, kind: f"p{n},{kind}{'|dent' * (n == 1)}"),
        rows("f,label", lambda n, kind: f"p{n},{kind}{' dent' * (n == 1)}"),
        rows("f;label", lambda n, kind: f"p{n};{[kind, 'old']}"),
        rows("", lambda n, _: f"img/p{n}.jpg {n % 3}{' 1' * (n == 2)}"),
        rows("f,a,b,c", lambda n, _: f"p{n},{n % 2},{n // 6},{int(n < 4)}"),
        rows("f,label", lambda n, kind: f"p{n},{kind}\np{n},old"),
    ],
)
def test_several_labels_to_a_picture_are_refused_as_such(tmp_path, table):
    with pytest.raises(UsageError, match="x.txt .*several labels to a picture"):
        read(build(tmp_path, FLAT | {"x.txt": table}))


@pytest.mark.parametrize(
    "names",
    [
        ("red apple", "green apple", "red pepper"),
        ("A", "a", "b"),
        ("-1", "1", "1"),
        ("none", "unknown", "mask"),
    ],
)
def test_names_that_only_look_odd_stay_classes(tmp_path, names):
    table = rows("f,label", lambda n, _: f"p{n},{names[n % 3]}")
    assert read(build(tmp_path, FLAT | {"x.csv": table})) == {n: names[n % 3] for n in TRUTH}


def test_masks_in_a_folder_like_a_class_are_known_by_their_few_colours(tmp_path):
    noise = dict(enumerate(content for content, _ in data.pictures(12, 0)))
    files = {f"{KINDS[n]}/{n}.jpg": content for n, content in noise.items()}
    masks = {f"{KINDS[n]} GT/{n}.png": data.solid((n, n, n)) for n in noise}
    assert indexed(build(tmp_path, files | masks), holdout_fraction=0.25).classes == KINDS[:3]


def test_a_list_is_paired_with_that_of_its_own_fold(tmp_path):
    for fold in (0, 1):
        for split, numbers in (("train", range(6)), ("val", range(6, 12))):
            own = ((n + 6 * fold) % 12 for n in numbers)
            build(tmp_path, {f"fold{fold}_{split}.csv": "".join(f"p{n},{KINDS[n]}\n" for n in own)})
    with pytest.raises(UsageError, match="fold0_train.csv and .*Input.train_path"):
        indexed(build(tmp_path, FLAT))
    for images in (
        indexed(tmp_path / "fold1_train.csv"),
        indexed(tmp_path, train_path="fold1_train.csv"),
    ):
        assert sorted(labels(images)["validation"]) == list(range(6))


def test_an_unlabelled_test_table_lends_no_other_column(tmp_path):
    files = pictures(lambda n, _: f"train/p{n}.jpg") | {f"test/t{n}.jpg": 20 + n for n in range(4)}
    files["train.csv"] = rows("id,view,label", lambda n, kind: f"p{n},{n % 2},{kind}")
    files["test.csv"] = "id,view\nt0,0\nt1,1\nt2,0\nt3,1"
    with pytest.raises(UsageError, match="test has no labels"):
        indexed(build(tmp_path, files)).require("validation")


def test_a_table_outside_the_named_folder_is_not_its_own(tmp_path):
    ids = ["n01440764", "n01443537", "n01484850"]
    files = pictures(lambda n, _: f"flat/{ids[n % 3]}_{n}.jpg")
    files["scores.csv"] = rows("file,label", lambda n, _: f"{ids[n % 3]}_{n}.jpg,{n % 3}")
    assert read(build(tmp_path, files) / "flat") == {n: ids[n % 3] for n in TRUTH}


def test_a_class_named_mask_is_kept(tmp_path):
    files = {
        f"{kind}/{n}.jpg": 6 * (kind == "mask") + n for kind in ("mask", "none") for n in range(6)
    }
    assert read(build(tmp_path, files)) == {n: "mask" if n > 5 else "none" for n in range(12)}


def test_a_class_list_makes_a_mark_a_class(tmp_path):
    table = rows("f,label", lambda n, kind: f"p{n},{kind.replace('fine', 'None')}")
    build(tmp_path, FLAT | {"x.csv": table, "mine.txt": "None\ndent\nrust"})
    assert read(tmp_path) == {n: kind for n, kind in TRUTH.items() if kind != "fine"}
    assert "4 images have no label in x.csv" in indexed(tmp_path, holdout_fraction=0.25).notes[0]
    assert set(read(tmp_path, class_list="mine.txt").values()) == {"None", "dent", "rust"}


@pytest.mark.parametrize(
    "setting",
    [
        {"label_column": "dx"},
        {"image_column": "id"},
        {"class_list": "mine.txt"},
        {"ignore_files": ("*.csv",)},
    ],
)
def test_a_setting_that_can_have_no_effect_is_refused(tmp_path, setting):
    with pytest.raises(UsageError, match=f"Input.{next(iter(setting))} = .* has no effect"):
        read(build(tmp_path, BY_CLASS | {"mine.txt": "a\nb\nc"}), **setting)


def test_a_class_list_names_numbered_folders(tmp_path):
    build(tmp_path, pictures(lambda n, _: f"{n % 3}/p{n}.jpg") | {"mine.txt": "dent\nfine\nrust"})
    assert read(tmp_path, class_list="mine.txt") == TRUTH


def test_pictures_in_two_classes_are_refused_unless_rare(tmp_path):
    with pytest.raises(UsageError, match=r"the same picture, 2 times: dent/p0.jpg \(dent\)"):
        read(build(tmp_path, BY_CLASS | {"fine/copy.jpg": 0, "fine/more.jpg": 2}))
    build(tmp_path, {f"{KINDS[n % 3]}/p{n}.jpg": n for n in range(12, 90)})
    assert "the same picture" in " ".join(indexed(tmp_path, holdout_fraction=0.25).notes)


def test_the_list_can_be_corrected_and_given_back(tmp_path, capsys):
    groups = {"x.csv": rows("file,patient", lambda n, _: f"p{n}.jpg,=P{n // 2}")}
    root, listed = build(tmp_path / "photos", BY_CLASS | groups), tmp_path / "list.csv"
    words = ["verify", f"--data_dir={root}", "--holdout_fraction=0.25", f"--list={listed}"]
    assert main(words) == 0
    with listed.open() as file:
        written = {row.pop("path"): row for row in csv.DictReader(file)}
    assert written["photos/rust/p5.jpg"] | {"split": ""} == {
        "label": "rust",
        "split": "",
        "group": "'=P2",
    }
    # Two patients, of two pictures each, are the fewest to give every class a picture.
    assert sorted(row["split"] for row in written.values()) == ["train"] * 8 + ["validation"] * 4

    listed.write_text(listed.read_text().replace("p5.jpg,rust", "p5.jpg,dent"))
    found = labels(indexed(listed))
    assert found["train"] | found["validation"] == TRUTH | {5: "dent"}
    assert main(words) == 2 and "may hold your corrections" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["list", "folders"])
def test_a_test_split_is_counted_kept_apart_and_scored(tmp_path, layout):
    split_of = dict(enumerate(["train"] * 12 + ["val"] * 3 + ["test"] * 5))
    files = {f"{split_of[n]}/{KINDS[n % 3]}/p{n}.jpg": n for n in split_of}
    if layout == "list":
        table = "".join(f"img/p{n}.jpg,{KINDS[n % 3]},{split_of[n]}\n" for n in split_of)
        files = {f"img/p{n}.jpg": n for n in split_of} | {"all.csv": f"path,label,split\n{table}"}
    root = build(tmp_path / "data", files)
    counted = trainer.verify(trainer.load_config([], {"Input.data_dir": root}))["splits"]
    assert [counted[split]["images"] for split in ("train", "validation", "test")] == [12, 3, 5]

    assert runs.train(root, tmp_path / "run", {"Recipe.epochs": 1})["eval_images"] == 3
    assert runs.read_json(tmp_path / "run/run.json")["data"]["test_images"] == 5
    scores = tmp_path / "scores.csv"
    assert (
        main(["evaluate", f"--model_dir={tmp_path}/run", "--split=test", f"--predictions={scores}"])
        == 0
    )
    with scores.open() as file:
        found = {row["file"].rpartition("/")[2]: row["label"] for row in csv.DictReader(file)}
    assert found == {f"p{n}.jpg": KINDS[n % 3] for n in range(15, 20)}


@pytest.mark.parametrize("way", ["{root}/disk/pictures", "../pictures"])
def test_a_list_behind_a_link_may_name_pictures_elsewhere(tmp_path, way):
    build(tmp_path / "disk/pictures", BY_CLASS)
    (tmp_path / "disk/sheets").mkdir()
    (link := tmp_path / "mine").symlink_to(tmp_path / "disk/sheets")
    folder = way.format(root=tmp_path)
    (link / "all.csv").write_text(rows("path,label", lambda n, k: f"{folder}/{k}/p{n}.jpg,{k}"))
    settings = {"Input.data_dir": link / "all.csv", "Input.holdout_fraction": 0.25}
    found = trainer.verify(trainer.load_config([], settings), list_file=tmp_path / "read.csv")
    assert not found["problems"]
    with (tmp_path / "read.csv").open() as file:
        listed = {row["path"] for row in csv.DictReader(file)}
    assert listed == {f"disk/pictures/{name}" for name in BY_CLASS}
