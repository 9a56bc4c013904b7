"""Every way of writing several labels to a picture gives the same sets, or a clear refusal."""

import csv
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import trainer
from tests.support import data
from trainer.errors import UsageError

NAMES = ["dent", "old paint", "rust"]
SETS = [[NAMES[bit] for bit in range(3) if n % 8 >> bit & 1] for n in range(24)]
PICTURES = [content for content, _ in data.pictures(len(SETS), seed=3)]


def table(header, rows, delimiter=","):
    text = io.StringIO()
    listed = [[f"p{n}.jpg", *row] for n, own in enumerate(SETS) for row in rows(own)]
    csv.writer(text, delimiter=delimiter).writerows([header, *listed] if header else listed)
    return text.getvalue()


def cells(write, **options):
    return table(["file", "tags"], lambda own: [[write(own)]], **options)


def flags(yes, no):
    return table(["file", *NAMES], lambda own: [[yes if name in own else no for name in NAMES]])


def config(source, **options):
    settings = {"data_dir": source, "multi_label": True, "holdout_fraction": 0.25} | options
    return trainer.load_config([], {f"Input.{key}": value for key, value in settings.items()})


@pytest.fixture
def root(tmp_path):
    for number, content in enumerate(PICTURES):
        data.write(tmp_path / "set" / "img" / f"p{number}.jpg", content)
    return tmp_path / "set"


def read(root, text, **options):
    """Each picture's labels, in order, and what `verify` says."""
    (root / "labels.csv").write_text(text)
    listing = root.parent / "listing.csv"
    listing.unlink(missing_ok=True)
    result = trainer.verify(config(root, **options), list_file=listing)
    if not listing.exists():
        raise UsageError(result["problems"][0])
    found = {row["path"]: json.loads(row["label"]) for row in csv.DictReader(listing.open())}
    return [found.get(f"set/img/p{n}.jpg") for n in range(len(SETS))], result


FORMS = {
    "semicolons": cells(";".join),
    "bars and spaces": cells(" | ".join),
    "commas": cells(", ".join),
    "commas between semicolons": cells(",".join, delimiter=";"),
    "lines": cells("\n".join),
    "Python": cells(repr),
    "tuples": cells(lambda own: repr(tuple(own))),
    "JSON": cells(json.dumps),
    "NumPy": cells(lambda own: str(np.array(own))),
    "SQL": cells(lambda own: "{" + ",".join(own) + "}"),
    "JSON Lines": "\n".join(json.dumps({"f": f"p{n}", "labels": s}) for n, s in enumerate(SETS)),
    "repeated rows": table(["file", "label"], lambda own: [[name] for name in own or [""]]),
    "a column for each place": table(["f", "tag 1", "tag 2", "tag 3"], lambda own: [own]),
    "one-hot": flags(1, 0),
    "one-hot beside a fold and a remark": table(
        ["file", "fold", "remark", *NAMES],
        lambda own: [
            [
                len(own),
                "bad, sorry" if len(own) == 3 else "fine",
                *(int(n in own) for n in NAMES),
            ]
        ],
    ),
    "floats": flags("1.0", "0.0"),
    "exponents": flags("1.00E+00", "0.00E+00"),
    "words": flags("TRUE", "FALSE"),
    "crosses": flags("x", ""),
    "signs": flags(1, -1),
    "letter case": cells(";".join).replace("p1.jpg,dent", "p1.jpg,Dent"),
}
RIVALS = table(
    ["file", "damage", "many", "any"], lambda own: [[";".join(own), len(own) // 2, int(bool(own))]]
)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sets(root, form):
    found, result = read(root, FORMS[form])
    assert found == SETS
    assert (result["classes"], result["problems"]) == (NAMES, [])
    counts = [split["per_class"] for split in result["splits"].values()]
    assert [sum(own[name] for own in counts) for name in NAMES] == [12, 12, 12]


def test_spaces_separate_words_and_numbers_that_a_class_list_names(root):
    found, result = read(root, cells(lambda own: " ".join(n.replace(" ", "_") for n in own)))
    assert found[7] == ["dent", "old_paint", "rust"]
    assert any("Spaces separate" in warning for warning in result["warnings"])
    (root / "classes.txt").write_text("\n".join(NAMES[::-1]))
    numbers = cells(lambda own: " ".join(str(2 - NAMES.index(name)) for name in own))
    assert read(root, numbers)[0] == SETS


def test_a_blank_is_no_label_and_an_unlabelled_picture_is_left_out(root):
    found, result = read(root, cells(";".join).replace("p1.jpg,dent", "p1.jpg,unlabelled"))
    assert found[:3] == [[], None, ["old paint"]]
    assert any("3 rows of labels.csv are blank" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (cells(";".join).replace("p5.jpg,dent;", "p5.jpg,dent|"), "'dent|rust' may be one label"),
        (flags(1, 0).replace("p2.jpg,0", "p2.jpg,-1"), "dent says neither yes nor no of p2.jpg"),
        (flags(1, 0).replace("p2.jpg,0", "p2.jpg,?"), "dent says neither yes nor no of p2.jpg"),
        (flags(1, 0).partition("\n")[2], "Name each column's label in a first row"),
        (cells(";".join).replace("p5.jpg,dent;", "p5.jpg,dent/"), "'dent/rust' may be one label"),
        (cells(lambda own: [int(name in own) for name in NAMES]), "lists a 0 or a 1 for each"),
        (RIVALS, "Input.label_column = 'damage', or to 'one-hot'"),
        (
            table(["file", "label", "Confidence"], lambda own: [[n, int(n in own)] for n in NAMES]),
            "some rows' labels are absent",
        ),
    ],
)
def test_what_is_ambiguous_is_refused(root, text, message):
    with pytest.raises(UsageError) as refusal:
        read(root, text)
    assert message in str(refusal.value)


def test_the_label_column_settles_rival_readings(root):
    assert read(root, RIVALS, label_column="damage")[0] == SETS
    assert read(root, RIVALS, label_column="one-hot")[1]["classes"] == ["any", "many"]


def test_without_the_setting_the_refusal_names_it(root):
    for text in (cells(";".join), flags(1, 0), FORMS["repeated rows"]):
        with pytest.raises(UsageError, match=r"Input\.multi_label = True"):
            read(root, text, multi_label=False)


def test_the_share_is_held_out_although_no_set_occurs_twice(root):
    rows = [f"p{n}.jpg," + ";".join(f"l{b}" for b in range(5) if n + 8 >> b & 1) for n in range(24)]
    _, result = read(root, "\n".join(["file,tags", *rows]))
    assert 5 <= result["splits"]["validation"]["images"] <= 7
    assert all(result["splits"]["train"]["per_class"].values())


def test_the_written_list_reads_back(root):
    _, first = read(root, flags(1, 0))
    again = trainer.verify(config(root.parent / "listing.csv", holdout_fraction=None))
    assert again["splits"] == first["splits"]


@pytest.mark.parametrize("decoded", [False, True])
def test_prepared_data_knows_its_sets(root, tmp_path, decoded):
    _, source = read(root, cells(";".join))
    prepared = trainer.prepare(root, tmp_path / "out", config(root), decoded=decoded)
    found = trainer.verify(trainer.load_config([], {"Input.data_dir": tmp_path / "out"}))
    assert prepared["classes"] == found["classes"] == NAMES
    assert (found["splits"], found["problems"]) == (source["splits"], [])


def test_parquet_may_list_numbers_that_its_features_name(tmp_path):
    features = {"labels": {"feature": {"names": NAMES[::-1], "_type": "ClassLabel"}}}
    for split, rows in {"train": slice(0, 18), "validation": slice(18, 24)}.items():
        numbers = [[2 - NAMES.index(name) for name in own] for own in SETS[rows]]
        content = pyarrow.table({"image": PICTURES[rows], "labels": numbers})
        described = {"huggingface": json.dumps({"info": {"features": features}})}
        path = data.write(tmp_path / "set" / f"{split}.parquet", b"")
        pyarrow.parquet.write_table(content.replace_schema_metadata(described), path)
    trainer.prepare(path.parent, tmp_path / "out", config(path.parent, holdout_fraction=None))
    found = trainer.verify(trainer.load_config([], {"Input.data_dir": tmp_path / "out"}))
    assert found["splits"]["train"]["per_class"] == {"dent": 9, "old paint": 8, "rust": 8}
