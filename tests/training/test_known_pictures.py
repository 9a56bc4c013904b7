"""Every command answers from the run's table of pictures, and leaves other people's files alone."""

import base64
import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.datasets.test_layouts import build
from tests.support import data, kinds, photos, runs
from tests.training.test_true_scores import HOLDOUT, LONGER, of
from trainer.cli.main import main
from trainer.datasets.cache import cache_folder
from trainer.errors import UsageError

KINDS = ["dent", "rust"]


def patients(numbers, patient=lambda n: n // 2):
    rows = (f"img/{n}.png,{KINDS[n // 2 % 2]},Ms Doe {patient(n)}" for n in numbers)
    files = {f"img/{n}.png": photos.png(n) for n in numbers}
    return files | {"labels.csv": "\n".join(["path,label,patient", *rows])}


def listed(path):
    with path.open() as file:
        return {row["path"].rpartition("/")[2]: row["split"] for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Sixteen patients with two pictures each, and a run that has held four of them out."""
    folder = tmp_path_factory.mktemp("known")
    root = build(folder / "data", patients(range(32)))
    summary = runs.train(root, folder / "run", HOLDOUT)
    trainer.verify(
        of(folder / "run", {"Input.data_dir": root} | HOLDOUT), list_file=folder / "l.csv"
    )
    return folder / "run", root, summary, listed(folder / "l.csv")


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run"), shutil.copytree(
        trained[1], tmp_path / "d"
    )


def test_pictures_that_are_compressed_again_keep_their_side(trained, copied, tmp_path):
    run, root = copied
    for path in root.glob("img/*"):
        Image.open(path).save(path, compress_level=0)
    result = trainer.evaluate(of(run, {"Input.data_dir": root} | HOLDOUT))
    assert (result["eval_images"], result["top_1"]) == (8, trained[2]["top_1"])
    assert runs.train(root, run, HOLDOUT)["weights_sha256"] == trained[2]["weights_sha256"]


def test_smaller_copies_of_trained_pictures_are_not_scored(trained, tmp_path):
    run, _, _, sides = trained
    files = {f"{KINDS[n // 2 % 2]}/{n}.jpg": photos.smaller(photos.png(n)) for n in range(32)}
    table = tmp_path / "scored.csv"
    settings = {"Input.data_dir": build(tmp_path / "d", files), "Run.predictions_file": table}
    assert trainer.evaluate(of(run, settings))["trained_images_left_out"] == 24
    with table.open() as file:
        names = {row["file"].rpartition("/")[2] for row in csv.DictReader(file)}
    assert {sides[name.replace("jpg", "png")] for name in names} == {"validation"}


def test_later_pictures_of_trained_patients_are_not_scored(trained, tmp_path):
    later = build(tmp_path, patients(range(100, 132), lambda n: (n - 100) // 2))
    result = trainer.evaluate(of(trained[0], {"Input.data_dir": later}))
    assert (result["eval_images"], result["trained_images_left_out"]) == (8, 24)
    assert "on their groups" in result["caveats"][0]


def test_the_same_patients_in_training_and_test_are_refused(tmp_path):
    splits = ["train", "test", "train", "test", "val", "val"]
    rows = (f"img/{n}.png,{KINDS[n // 2 % 2]},P{n // 2},{splits[n % 6]}" for n in range(24))
    table = {"labels.csv": "\n".join(["path,label,patient,split", *rows])}
    with pytest.raises(UsageError, match="groups that the test split has too"):
        runs.train(build(tmp_path / "d", patients(range(24)) | table), tmp_path / "run")


def test_replaced_files_are_noticed(trained, copied):
    run, root = copied
    for side, seed in (("train", 200), ("validation", 201)):
        name = next(name for name, own in trained[3].items() if own == side)
        data.write(root / "img" / name, photos.png(seed))
        with pytest.raises(UsageError, match="--allow_changes"):
            runs.train(root, run, HOLDOUT)


def test_the_table_shows_no_name_and_goes_into_no_export(trained, tmp_path):
    run = trained[0]
    table = runs.read_json(run / "pictures.json")
    rows = base64.b64decode(table["own"])
    assert (table["format_version"], len(rows)) == (2, 32 * 61)
    assert b"Doe" not in rows + b"".join(path.read_bytes() for path in run.glob("*.json"))

    trainer.export(of(run), out := tmp_path / "out")
    assert not any(table["own"][:40].encode() in p.read_bytes() for p in out.glob("*.*"))


def test_a_score_says_when_the_weights_pictures_are_not_known(folders, tmp_path):
    settings = {"Model.name": "resnet18", "Recipe.epochs": 0.2, "Recipe.warmup_epochs": 0}
    assert runs.train(folders, tmp_path / "run", settings, None)["notes"] == []
    trainer.export(of(tmp_path / "run"), tmp_path / "out", "safetensors")
    named = {"Model.weights": tmp_path / "out", "Input.data_dir": folders / "train"}
    result = trainer.evaluate(trainer.load_config([], named))
    assert result["eval_images"] == 48 and "It is not known which" in result["caveats"][0]


def test_verify_lists_the_split_that_these_weights_will_get(trained, tmp_path):
    run, _, _, before = trained
    root = build(tmp_path / "grown", patients(range(96)))
    words = ["verify", f"--data_dir={root}", "--holdout_fraction=0.25"]
    assert main([*words, f"--weights={run}", f"--list={tmp_path}/with.csv"]) == 0
    assert main([*words, f"--list={tmp_path}/without.csv"]) == 0
    assert before.items() <= listed(tmp_path / "with.csv").items()
    assert not before.items() <= listed(tmp_path / "without.csv").items()


def test_a_teacher_that_is_added_later_is_checked(trained, copied, tmp_path):
    run, root = copied
    everything = {f"train/{KINDS[n // 2 % 2]}/{n}.png": photos.png(n) for n in range(32)}
    everything |= {f"val/{KINDS[n % 2]}/{n}.png": photos.png(n) for n in range(50, 54)}
    runs.train(build(tmp_path / "all", everything), tmp_path / "teacher", {"Recipe.epochs": 1})
    with pytest.raises(UsageError, match="has trained on them"):
        runs.train(root, run, HOLDOUT | LONGER | {"Recipe.teacher": str(tmp_path / "teacher")})


def test_our_own_output_is_passed_over_and_nothing_else_is_replaced(trained, tmp_path):
    root = build(tmp_path / "d", {f"{KINDS[n % 2]}/{n}.png": photos.png(n) for n in range(8)})
    config = trainer.load_config([], {"Input.data_dir": root} | HOLDOUT)
    before = trainer.verify(config, contact_sheet=root / "sheet.png")
    run = shutil.copytree(trained[0], root / "runs/a")
    files = {"Run.csv_file": root / "labels.csv", "Run.embeddings_file": root / "all.npz"}
    for maps in ({"Run.heat_maps_dir": root / "maps"}, {}):
        trainer.predict(of(run, files | maps), [root / "dent/0.png"])
    assert trainer.verify(config) == before

    (root / "labels.csv").write_text("file,predicted,checked by me\n")
    np.savez(root / "all.npz", embeddings=[1], files=["a"])
    for key, path in files.items():
        with pytest.raises(UsageError, match=f"{path.name} exists and holds something else"):
            trainer.predict(of(run, {key: path}), [root / "dent/0.png"])


def test_scoring_converts_nothing_into_the_cache(trained, tmp_path):
    upright = {f"{KINDS[n % 2]}/{n}.png": np.asarray(photos.photo(n)) for n in range(60, 66)}
    losses = []
    for name, encode in (("plain", data.encode), ("turned", lambda a, f: kinds.turned(a, 6, f))):
        root = build(tmp_path / name, {key: encode(one, "PNG") for key, one in upright.items()})
        losses.append(trainer.evaluate(of(trained[0], {"Input.data_dir": root}))["loss"])
    assert losses[0] == losses[1] and not list(Path(cache_folder()).glob("converted/[!.]*"))
