"""The overhead, spot prices, the choice of the data's form, and the launch command."""

import csv
import json
import math
import re
import shlex
import shutil

import pytest

import trainer
from tests.estimates.test_estimate import row, table_of
from tests.support import runs
from tests.support.processes import ROOT
from tests.training.test_resume import EVERY_STEP
from trainer.cli import arguments
from trainer.cli.main import main
from trainer.errors import UsageError
from trainer.estimates.staged_form import cheapest_form
from trainer.estimates.start_up import host_seconds
from trainer.machines import machine_table

IMAGES = 1_281_167 + 50_000
PLAIN = {"Runtime.fused_layers": False}
MILD = ["mosaic_mild.gin"]


def minutes(found):
    return {part: hours * 60 for part, hours in found["overhead"].items() if hours}


def test_the_overhead_by_hand():
    assumed = {"boot_minutes": 7, "copy_mb_per_second": 1000, "decode_images_per_cpu_second": 200}
    found = row("p4d.24xlarge", PLAIN | {"Input.staged_form": "decoded"}, assumptions=assumed)
    expected = {"boot": 7, "install": 2, "copy": 150 / 60, "convert": IMAGES / 200 / 96 / 60}
    # A step and an evaluation are autotuned side by side.
    expected |= {"compile": 1 + host_seconds(8, 1, False) / 60, "finish": 2}
    assert minutes(found) == pytest.approx(expected)
    assert found["overhead_hours"] == pytest.approx(sum(expected.values()) / 60)


def test_each_size_sam_and_the_race_are_compiled():
    def allowed(machine, bindings):
        """The minutes that come on top of the host's own work."""
        one, none = (
            minutes(row(machine, bindings, assumptions={"compile_minutes": n})).get("compile", 0)
            for n in (1, 0)
        )
        return round(one - none)

    sam = PLAIN | {"Recipe.sam_rho": 0.5, "Recipe.sam_every_steps": 10}
    for machine in ("p5.4xlarge", "tpu-v3-8"):
        assert (allowed(machine, PLAIN), allowed(machine, {}), allowed(machine, sam)) == (2, 3, 3)
        assert allowed(machine, PLAIN | {"Input.start_image_size": 192}) > 2
        assert allowed(machine, {"Recipe.epochs": 0.01}) == 2  # Too short for a race.
    assert (allowed("p4d.24xlarge", sam), allowed("p4d.24xlarge", {})) == (1, 2)


def test_the_hosts_start_up_is_what_was_measured():
    with (ROOT / "data/speed/start_up.csv").open() as file:
        rows = [{key: int(cell) for key, cell in one.items()} for one in csv.DictReader(file)]
    for one in rows:
        gpus, sizes = one["gpus"], one["image_sizes"]
        expected = one["serial"] + (one["in_all"] - one["serial"]) / gpus + one["race"]
        assert host_seconds(gpus, sizes, races=True) == pytest.approx(expected)
    found = row("p4d.24xlarge", {}, MILD, assumptions={"compile_minutes": 0})
    assert minutes(found)["compile"] * 60 == pytest.approx(expected) and (gpus, sizes) == (8, 4)


def test_a_machine_of_ones_own_only_compiles(tmp_path):
    table = table_of(tmp_path, "machine,accelerator,devices,vcpus\nmine,A100,1,32\n")
    found = row("mine", PLAIN, machine_table=table)
    assert (list(minutes(found)), found["launch"]) == (["compile"], None)


def test_spot_has_its_price_and_an_allowance_for_restarts():
    bindings = PLAIN | {"Input.staged_form": "jpeg"}
    usual, spot = (row("p4d.24xlarge", bindings, spot=spot) for spot in (False, True))
    working = usual["hours"] - usual["overhead_hours"]
    compiling = minutes(usual)["compile"]
    start, half_an_epoch = (5 + 2 + 150e3 / 400 / 60 + compiling) / 60, working / 90 / 2
    lost = 0.1 * (working + start) * (start + half_an_epoch)
    assert spot["hours"] == pytest.approx(usual["hours"] + lost)
    assert spot["dollars"] == pytest.approx(spot["hours"] * 12.5)
    assert "2025" in spot["price_source"] and "spot" in spot["price_source"]
    unpriced = row("p5.4xlarge", spot=True)
    assert unpriced["dollars"] is None and "no spot price" in unpriced["notes"][-1]


def test_decoding_is_chosen_only_if_it_pays():
    short, long = (row("p4d.24xlarge", {"Recipe.epochs": n}, MILD) for n in (2, 200))
    assert (short["data"]["form"], long["data"]["form"]) == ("JPEGs", "decoded")
    assert (
        long["hours"]
        < row("p4d.24xlarge", {"Recipe.epochs": 200, "Input.staged_form": "jpeg"}, MILD)["hours"]
    )
    slow = {"decode_images_per_cpu_second": 1, "shrink_images_per_cpu_second": 1}
    assert row("p4d.24xlarge", {}, MILD, assumptions=slow)["data"]["form"] == "JPEGs"


def test_the_bucket_is_priced_apart():
    assert trainer.estimate()["bucket_dollars_per_month"] == pytest.approx(150 * 0.023)


def test_a_weak_estimate_does_not_lead_however_cheap():
    rows = trainer.estimate(prices={"tpu-v6e-8": 0.01})["machines"]
    assert [one["machine"] for one in rows[-2:]] == ["tpu-v6e-8", "tpu-v4-8"]


def test_the_last_line_launches_the_first_row(capsys):
    own = ["--gin_param", "Run.eval_every_epochs = 5"]
    assert main(["estimate", "--target", "78", "--spot", "--machine", "p4d.24xlarge", *own]) == 0
    out = capsys.readouterr().out
    assert "* mosaic_mild's is not a plain evaluation: averaged weights, at 224 px." in out
    words = shlex.split(out.splitlines()[-1])
    assert words[:4] == ["sky", "jobs", "launch", "deploy/skypilot.yaml"] and "--use-spot" in words
    env = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
    parsed = arguments.parse(["train", *shlex.split(env["ARGS"])])
    config = trainer.load_config(parsed.gin_file, parsed.gin_param)
    assert (config.recipe.epochs, config.run.eval_every_epochs, parsed.spot) == (60, 5, True)
    same = row("p4d.24xlarge", runs.bound(config), spot=True)
    assert (env["MACHINE"], env["FORM"]) == ("p4d.24xlarge", same["data"]["staged_form"])
    assert int(env["MAX_DOLLARS"]) == math.ceil(same["range"]["dollars"][1])


def test_only_a_compiled_machine_that_can_be_rented_is_launched(capsys):
    rows = {one["machine"]: one for one in trainer.estimate()["machines"]}
    without = {name for name, one in rows.items() if not one["launch"]}
    assert without == {"p3.8xlarge", "tpu-v2-8", "tpu-v4-8", "tpu-v5e-8", "tpu-v6e-8"}
    assert "retired" in rows["p3.8xlarge"]["notes"][0]
    assert "never been compiled for the TPU v5e" in rows["tpu-v5e-8"]["notes"][0]

    machines = ["--machine=tpu-v5e-8", "--machine=p4d.24xlarge", "--price=tpu-v5e-8=1"]
    assert main(["estimate", *machines]) == 0
    how, command = capsys.readouterr().out.splitlines()[-2:]
    assert how.startswith("To rent p4d.24xlarge, the cheapest") and "MACHINE=p4d" in command


def test_the_form_of_the_data_fits_the_nvme_disk(tmp_path):
    # The JPEGs take 150 GB, and a copy at 320 px 55 GB more.
    table = "machine,like,vcpus,local_disk_gb\nroomy,g5.2xlarge,2,225\ntight,g5.2xlarge,2,200\n"
    roomy, tight = (
        row(name, machine_table=table_of(tmp_path, table)) for name in ("roomy", "tight")
    )
    assert (roomy["data"]["staged_form"], tight["data"]["staged_form"]) == ("jpeg_320", "jpeg")


def test_files_that_would_not_reach_the_rented_machine_are_named(tmp_path, monkeypatch, capsys):
    def notes(*words):
        assert main(["estimate", "--machine", "p4d.24xlarge", "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)["notes"]

    shutil.copytree(ROOT / "tests/training/stored_run_v1/run", tmp_path / "runs/first")
    (tmp_path / "mine.gin").write_text("Recipe.epochs = 3\n")
    monkeypatch.chdir(tmp_path)
    assert notes("--gin_file", "mine.gin", "--gin_file", "fast.gin") == []
    [note] = notes("--gin_file", str(tmp_path / "mine.gin"))
    assert f"will not have {tmp_path}/mine.gin." in note
    [note] = notes("--gin_param", "Recipe.teacher = './runs/first'")
    assert "will not have ./runs/first." in note


def test_the_readmes_table_is_todays_estimate():
    table = re.findall(
        r"^\| `(\w+)`.*?([\d.]+) epochs (.*)", (ROOT / "README.md").read_text(), re.M
    )
    assert len(table) == 5
    for recipe, epochs, cells in table:
        for spot in (False, True):
            found = row("p4d.24xlarge", [f"Recipe.epochs={epochs}"], [f"{recipe}.gin"], spot=spot)
            time = "" if spot else f"~{found['hours'] * 60:.0f} | "
            assert f"| {time}~${found['dollars']:.0f} |" in cells


@pytest.mark.parametrize("recipe", [[], ["--gin_file", "mosaic_mild.gin"]])
def test_the_guides_launch_commands_are_todays(capsys, recipe):
    assert main(["estimate", "--spot", "--machine", "p4d.24xlarge", *recipe]) == 0
    guide = (ROOT / "docs/imagenet.md").read_text().replace("\\\n  ", "")
    assert capsys.readouterr().out.splitlines()[-1] in guide.splitlines()


@pytest.fixture(scope="module")
def prepared(folders, tmp_path_factory):
    trainer.prepare(folders, shards := tmp_path_factory.mktemp("prepared") / "shards")
    return shards


def test_a_staged_form_trains_as_data_prepared_in_that_form(prepared, tmp_path):
    trainer.prepare(prepared, tmp_path / "by hand", decoded=True, short_side=20)
    expected = runs.train(tmp_path / "by hand", tmp_path / "expected")
    staged = {"Input.staged_form": "decoded_20", "Input.staging_dir": str(tmp_path / "disk")}
    runs.interrupted(4, prepared, tmp_path / "run", staged | EVERY_STEP)
    # The second machine has an empty disk, and would itself have kept the JPEGs.
    staged = {"Input.staged_form": "auto", "Input.staging_dir": str(tmp_path / "new disk")}
    config = runs.config(prepared, tmp_path / "run", staged | {"Runtime.device": "cpu"})
    resumed = trainer.train(config, machine="p4d.24xlarge")
    assert resumed["weights_sha256"] == expected["weights_sha256"]


@pytest.mark.parametrize(("epochs", "form"), [(2, "jpeg"), (200, "decoded")])
def test_auto_takes_the_estimates_form(prepared, folders, epochs, form):
    def chosen(data_dir):
        bindings = {"Input.data_dir": data_dir, "Input.staged_form": "auto"}
        config = trainer.load_config(MILD, bindings | {"Recipe.epochs": epochs} | small)
        return cheapest_form(config, machine_table()["p4d.24xlarge"], False)

    small = {"Recipe.batch_size": 48, "Recipe.warmup_epochs": 0}
    assert (chosen(prepared), chosen(folders)) == (form, None)


@pytest.mark.parametrize(
    ("form", "message"),
    [("auto", "is for `train --machine"), ("decoded", "needs JPEG shards"), ("png", "no form")],
)
def test_a_form_that_cannot_be_made_is_refused(folders, tmp_path, form, message):
    with pytest.raises(UsageError, match=message):
        runs.train(folders, tmp_path / "run", {"Input.staged_form": form})
