"""Estimates against arithmetic done by hand from the published and the compilers' figures."""

import json
import math
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from tests.support import runs
from tests.support.processes import ROOT, flags
from trainer.cli.main import main
from trainer.datasets.prepare.local_copy import Form
from trainer.errors import UsageError
from trainer.estimates import device_model, host_model
from trainer.machines import machine_table
from trainer.report.sources import parse_price
from trainer.runs.starting_point import StartingPoint
from trainer.runtime.choices import Hardware

IMAGES = 90 * (1_281_167 // 1024) * 1024


def row(machine, bindings=None, files=(), **options):
    config = trainer.load_config(files, bindings or {})
    [found] = trainer.estimate(config, machine, **options)["machines"]
    return found


def table_of(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "mine.csv").write_bytes(text.encode(encoding))
    return path


def test_every_machine_is_estimated_without_tensorflow(processes):
    job = processes.program(
        sys.executable, "-X", "importtime", "-m", "trainer", "estimate", "--json"
    )
    rows = job.result()["machines"]
    assert not re.search(r" (tensorflow|tf_keras|official|ml_dtypes)$", job.err, re.M)
    assert len(rows) == 23 and {"p3.8xlarge", "tpu-v5e-8"} <= {one["machine"] for one in rows}
    ranks = [(one["weak"], one["dollars"]) for one in rows]
    assert ranks == sorted(ranks)
    assert {one["machine"] for one in rows if one["weak"]} == {"tpu-v4-8", "tpu-v6e-8"}
    for one in rows:
        assert one["layout"]["batch_size"] == 1024
        assert one["basis"] in ("published", "model") and one["pace"] in ("devices", "input")
        assert one["data"]["form"] and one["precision"].startswith("mixed_")
        for key, (low, high) in one["range"].items():
            assert 0 < low <= one[key] <= high and low < high


def test_a_published_figure_gives_the_hours_and_dollars():
    found = row("P4D.24xlarge")
    assert (found["basis"], found["images_per_second"]) == ("published", pytest.approx(17_400))
    training = found["hours"] - found["evaluation_hours"] - found["overhead_hours"]
    assert training == pytest.approx(IMAGES / 17_400 / 3600)
    assert found["dollars"] == pytest.approx(found["hours"] * 21.96)


def test_four_v100s_lie_between_the_published_one_and_eight():
    per_doubling = (9510 / 8 / 1270) ** (1 / 3)
    found = row("p3.8xlarge", files=["hardware/p3_8xlarge.gin"])
    assert found["images_per_second"] == pytest.approx(4 * 1270 * per_doubling**2)
    assert (found["precision"], found["layout"]["replica_batch"]) == ("mixed_float16", 256)


def test_the_model_adds_traffic_and_arithmetic():
    def seconds(gigabytes, bandwidth, teraflops):
        return gigabytes / 256 / bandwidth + 3 * 8.178e9 / (teraflops * 1e12)

    expected = 1270 * seconds(98.7, 898, 125) / seconds(104.3, 600, 70)
    found = row("g5.12xlarge", {"Runtime.num_devices": 1})
    assert (found["basis"], found["images_per_second"]) == ("model", pytest.approx(expected, 0.02))

    # The fused layers' saving is a compiler's count, and raises only the fast end of the range.
    plain = row("g5.12xlarge", {"Runtime.num_devices": 1, "Runtime.fused_layers": False})
    assert plain["images_per_second"] == found["images_per_second"]
    gain = seconds(104.3, 600, 70) / seconds(68.9, 600, 70)
    low, high = plain["range"]["images_per_second"]
    assert found["range"]["images_per_second"] == pytest.approx([low, high * gain], 0.01)


def test_the_docs_give_the_models_error_against_each_published_figure():
    page = (ROOT / "docs/estimate.md").read_text()
    unfitted = [one for one in device_model.published() if not one.fitted]
    assert len(unfitted) == 10
    for one in unfitted:
        model = device_model.modelled_speed(one)
        error = f"{model / one.images_per_second - 1:+.0%}"
        assert f"| {one.images_per_second:,.0f} | {round(model, -1):,.0f} | {error} |" in page


def test_what_a_recipe_changes():
    plain = row("g5.12xlarge")
    small = row("g5.12xlarge", {"Input.image_size": 160})
    assert small["images_per_second"] == pytest.approx(plain["images_per_second"] * 1.96, 0.02)
    deep = row("p3.8xlarge", {"Model.name": "resnet152"})
    assert (deep["basis"], deep["layout"]["accumulation_steps"]) == ("model", 2)
    assert 2 < deep["hours"] / row("p3.8xlarge")["hours"] < 2.9
    # A forward pass has a third of a step's FLOPs, and a quarter of its bytes.
    assert 1 / 4 < plain["evaluation_hours"] * 3600 * plain["images_per_second"] / 4.5e6 < 0.4
    seldom = row("g5.12xlarge", {"Run.eval_every_epochs": 10})
    assert seldom["evaluation_hours"] == pytest.approx(plain["evaluation_hours"] / 10)
    # The flipped pair, and the plain figure beside it.
    thrice = row("g5.12xlarge", {"Input.eval_flip": True})
    assert thrice["evaluation_hours"] == pytest.approx(plain["evaluation_hours"] * 3)
    frozen = row("g5.48xlarge", {"Model.freeze": "backbone"})
    assert 2.5 < frozen["images_per_second"] / row("g5.48xlarge")["images_per_second"] < 4


@settings(max_examples=20)
@given(st.sampled_from(sorted(set(machine_table()) - {"rented-4xv100"})), st.integers(1, 300))
def test_hours_grow_with_the_epochs(machine, epochs):
    form = {"Input.staged_form": "jpeg"}
    one, many = (row(machine, {"Recipe.epochs": n} | form) for n in (1, epochs))
    fixed = one["overhead_hours"]
    assert many["hours"] == pytest.approx(fixed + (one["hours"] - fixed) * epochs)


@pytest.mark.parametrize(
    ("vcpus", "memory", "prepare", "pace"),
    [
        (96, 1152, [], "devices"),
        (48, 1152, ["--decoded"], "devices"),
        (48, 256, ["--short_side", "320"], "devices"),
        (12, 800, ["--decoded", "--short_side", "320"], "devices"),
        (12, 256, ["--short_side", "320"], "input"),
    ],
)
def test_the_host_decides_the_data_and_the_pace(tmp_path, vcpus, memory, prepare, pace):
    table = table_of(tmp_path, f"machine,like,vcpus,host_gib\nmine,p4d.24xlarge,{vcpus},{memory}\n")
    found = row("mine", machine_table=table)
    assert (found["data"]["prepare"], found["pace"]) == (prepare, pace)
    assert (found["images_per_second"] < 17_000) == (pace == "input")
    low, high = found["range"]["images_per_second"]
    assert low < found["images_per_second"] < high


@pytest.mark.parametrize(
    ("bindings", "measured"),
    [
        ({"Input.repeats": 1}, 175),
        ({}, 258),
        ({"Runtime.resize_on": "host"}, 82),
    ],
)
def test_the_host_model_gives_back_what_was_measured_of_rsb_a2(bindings, measured):
    config = trainer.load_config(["recipes/rsb_a2.gin"], bindings)
    slowest, _ = host_model.slowest_and_fastest_cpu()
    on_host = config.runtime.resize_on == "host"
    seconds = slowest.training_seconds(Form(), config.input, 224, on_host)
    assert 1 / seconds == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("like", "memory", "bindings", "measured", "kilobytes"),
    [
        ("p4d.24xlarge", 640, {}, 3033, 479),
        ("p4d.24xlarge", 64, {}, 548, 442),
        ("p4d.24xlarge", 640, {"Runtime.resize_on": "host"}, 357, 151),
        ("tpu-v5e-8", 640, {}, 3033, 0),
    ],
)
def test_a_gpus_host_also_copies_to_pinned_memory(
    tmp_path, like, memory, bindings, measured, kilobytes
):
    """479 kB take 38/148 of the time of a decoded image, of which the Xeon reads 3,033 a second."""
    table = table_of(tmp_path, f"machine,like,vcpus,host_gib\nmine,{like},2,{memory}\n")
    seconds = 1 / measured + kilobytes / 479 * 38 / 148 / 3033
    form = {"Input.staged_form": "decoded_320" if memory > 500 else "jpeg_320"}
    found = row("mine", bindings | form, machine_table=table)
    assert found["images_per_second"] == pytest.approx(2 / seconds, 1e-3)


def test_every_shipped_recipe_has_an_estimate_on_every_machine():
    rows = trainer.estimate(target=0.5)["machines"]
    recipes = {path.stem for path in (ROOT / "gin/recipes").glob("*.gin")}
    assert {one["recipe"] for one in rows} == recipes - {"distill"}  # Its accuracy is unknown.
    assert [one["detail"] for one in rows if not one["basis"]] == []


def test_a_target_ranks_the_recipes_that_reach_it(capsys):
    assert main(["estimate", "--target", "80", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["machines"]
    assert {one["recipe"] for one in rows} == {"rsb_a1", "torchvision_v2"} and len(rows) == 46
    ranks = [(one["weak"], one["dollars"]) for one in rows]
    assert ranks == sorted(ranks)
    rows = trainer.estimate(None, "p4d.24xlarge", target=0.772)["machines"]
    assert (rows[0]["recipe"], rows[0]["epochs"]) == ("mosaic_mild", 60)
    fast = next(one for one in rows if one["recipe"] == "fast")
    assert fast["arguments"] == [
        "--gin_file",
        "recipes/fast.gin",
        "--gin_param",
        "Recipe.epochs=40",
    ]
    assert (
        fast["hours"] == row("p4d.24xlarge", {"Recipe.epochs": 40}, ["recipes/fast.gin"])["hours"]
    )


def test_the_text_marks_every_figure_and_shows_none_without_a_basis(capsys):
    assert main(["estimate", "--gin_file", "hardware/tpu_vm.gin"]) == 0
    out = capsys.readouterr().out
    lines = [line for line in out.splitlines() if " × " in line and "bfloat16" in line]
    assert len(lines) == 5 and all(line.count("~") == 4 for line in lines)
    assert "p3.8xlarge: no estimate. The settings ask for a TPU" in out


def benchmark_file(tmp_path, speeds, cores=32, name="Tesla V100-SXM2-16GB", settings=(), **changes):
    """The released format, as a GPU machine would fill it in."""
    file = runs.read_json(ROOT / "tests/report/stored_benchmark_v1.json")
    devices = {"kind": "gpu", "name": name, "count": 4, "memory_bytes": 16 * 2**30}
    file["hardware"] |= {"devices": devices | {"compute_capability": [7, 0]}, "cpu_cores": cores}
    cell = {"model": "resnet50", "precision": "mixed_float16", "xla": True, "image_size": 224}
    cell |= {
        "status": "ok",
        "devices": 4,
        "batch_size": 256,
        "stdev": 1,
        "input_wait_share": 0,
    } | changes
    file["settings"].update(settings)
    file["results"] = [
        file["results"][0] | cell | {"data": data, "images_per_second": speed}
        for data, speed in speeds.items()
    ]
    file["price_per_hour"] = 3
    (path := tmp_path / "bench.json").write_text(json.dumps(file))
    return path


@pytest.mark.parametrize(
    ("speeds", "cores", "speed", "pace"),
    [
        ({"synthetic": 4000}, 32, 4000, "devices"),
        ({"synthetic": 4000, "real": 3900}, 32, 3900, "devices"),
        ({"synthetic": 4000, "real": 2500}, 32, 2500, "input"),
        ({"synthetic": 4000, "real": 2500}, 8, 4000, "devices"),
    ],
)
def test_a_benchmark_comes_before_a_published_figure(tmp_path, speeds, cores, speed, pace):
    found = row("p3.8xlarge", benchmarks=[benchmark_file(tmp_path, speeds, cores)])
    assert (found["basis"], found["pace"]) == ("benchmark", pace)
    assert found["images_per_second"] == pytest.approx(speed)
    assert found["range"]["images_per_second"] == pytest.approx([speed / 1.05, speed * 1.05])


@pytest.mark.parametrize(
    ("speeds", "wait", "speed", "data"),
    [
        ({"synthetic": 4000, "real": 3900, "input_only": 5000}, 0, 5000, "as benchmarked"),
        ({"real": 2000}, 0.5, 2000, "as benchmarked"),
        ({"real": 4000}, 0, 4000 * 1.96, "JPEGs"),
    ],
)
def test_smaller_images_do_not_outrun_the_measured_input(tmp_path, speeds, wait, speed, data):
    path = benchmark_file(tmp_path, speeds, input_wait_share=wait)
    found = row("p3.8xlarge", {"Input.image_size": 160}, benchmarks=[path])
    assert (found["images_per_second"], found["data"]["form"]) == (pytest.approx(speed, 0.02), data)
    assert ("`prepare --short_side 256`" in found["notes"][-1]) == (data == "as benchmarked")
    assert found["price_per_hour"] == 3


def test_a_row_like_another_has_its_own_speed_and_no_borrowed_price(tmp_path):
    text = "machine,like,devices,gb_per_second\nhalf,p4d.24xlarge,4,\nquick,p4d.24xlarge,,2039\n"
    half, quick = (row(name, machine_table=table_of(tmp_path, text)) for name in ("half", "quick"))
    assert (half["dollars"], half["range"]["dollars"]) == (None, None)
    assert quick["images_per_second"] > 1.15 * 17_400
    assert "the price of p4d.24xlarge in 2025" in quick["price_source"]


def test_a_limit_that_the_run_would_hit_is_noted():
    notes = [row("p4d.24xlarge", {"Run.max_dollars": limit})["notes"] for limit in (30, 100)]
    assert ["would stop this run" in "".join(one) for one in notes] == [True, False]


def test_hardware_outside_the_table_goes_by_its_benchmark(tmp_path):
    path = benchmark_file(tmp_path, {"synthetic": 900}, name="NVIDIA TITAN V", model="vgg16")
    result = trainer.estimate(trainer.load_config([], {"Model.name": "vgg16"}), benchmarks=[path])
    first, *others = result["machines"]
    assert (first["machine"], first["price_per_hour"]) == ("bench", 3)
    assert first["images_per_second"] == pytest.approx(900)
    assert {(one["basis"], one["hours"], one["dollars"]) for one in others} == {(None, None, None)}


@pytest.mark.parametrize(
    "change",
    [
        {"precision": "float32"},
        {"devices": 1},
        {"workers": 2},
        {"batch_size": 8},
        {"settings": {"Model.freeze": "backbone"}},
    ],
)
def test_a_benchmark_of_something_else_is_not_used_and_that_is_said(tmp_path, change):
    path = benchmark_file(tmp_path, {"synthetic": 1}, **change)
    result = trainer.estimate(None, "p3.8xlarge", benchmarks=[path])
    assert result["machines"][0]["basis"] == "published"
    assert f"{path} was not used" in result["notes"][0]


def test_one_table_prices_the_estimate_the_report_and_the_overlays(tmp_path):
    for name, machine in machine_table().items():
        assert machine.date and machine.source
        assert parse_price(name).on_demand == machine.price_per_hour
    overlay, p3 = trainer.load_config(["hardware/p3_8xlarge.gin"]).runtime, row("p3.8xlarge")
    assert (overlay.price_per_hour, overlay.num_devices, overlay.precision) == (
        p3["price_per_hour"],
        p3["layout"]["replicas"],
        p3["precision"],
    )
    # The overlay's price is no other machine's.
    assert row("g4dn.12xlarge", files=["hardware/p3_8xlarge.gin"])["price_per_hour"] == 3.91
    table = table_of(tmp_path, "machine,price_per_hour\np3.8xlarge,3.50\n")
    assert parse_price("p3.8xlarge", str(table)).on_demand == 3.5
    for spot in (
        row("p3.8xlarge", machine_table=table),
        row("p3.8xlarge", prices={"p3.8xlarge": 3.5}),
        row("p3.8xlarge", {"Runtime.price_per_hour": 3.5}),
    ):
        assert spot["dollars"] == pytest.approx(p3["hours"] * 3.5)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "Machine,Accelerator,Devices,vCPUs,Price_per_hour\r\nBüro,a100,2,32,$2.5\r\n",
            "utf-8-sig",
        ),
        ("machine\taccelerator\tdevices\tvcpus\tprice_per_hour\nBüro\tA100\t2\t32\t2.5", "utf-16"),
        ("machine; like; devices; price_per_hour;\n\nBüro; p4d.24xlarge; 2; 2.50;\n", "utf-8"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    found = row("büro", machine_table=table_of(tmp_path, text, encoding))
    assert (found["machine"], found["devices"], found["price_per_hour"]) == (
        "Büro",
        "2 × A100",
        2.5,
    )
    assert found["images_per_second"] == pytest.approx(2 * 2375, 0.03)


@pytest.mark.parametrize(
    ("words", "table", "message"),
    [
        ("--machine p3.8xl", "", "Did you mean p3.8xlarge?"),
        ("--machine rented-4xv100", "", "only a price"),
        ("--price 3", "", "--price MACHINE=PRICE"),
        ("--price p3.8xlarge=free", "", "not a number above 0"),
        ("--target 85", "", "the highest is torchvision_v2's 80.9%"),
        ("--target 76 --gin_param Recipe.epochs=5", "", "cannot take Recipe.epochs"),
        ("--gin_param Model.name=vit_b16", "", "no figure for vit_b16"),
        ("--gin_param Runtime.precision=float32", "", "no figure for float32"),
        ("--gin_param Input.train_images=100", "", "more than the 100 training images"),
        ("--gin_file hardware/multi_worker.gin", "", "for one machine"),
        ("--machine p3.8xlarge --gin_param Runtime.precision=mixed_bfloat16", "", "no bfloat16"),
        ("--machine p3.8xlarge --gin_param Recipe.batch_size=1022", "", "does not divide among 4"),
        ("--assume boot_minute=3", "", "Did you mean boot_minutes?"),
        ("--assume copy_mb_per_second=0", "", "Cannot assume copy_mb_per_second"),
        ("--assume boot_minutes=nan", "", "boot_minutes"),
        ("--assume boot_minutes", "", "NAME="),
        ("--benchmark nowhere.json", "", "There is no file"),
        ("--benchmark setup.cfg", "", "not valid JSON"),
        ("", "machine,prise_per_hour\np3.8xlarge,1", "Did you mean price_per_hour?"),
        ("", "machine;price_per_hour\np3.8xlarge;3,50", "Write a plain number"),
        ("", "machine,price_per_hour\np3.8xlarg,3", "Did you mean p3.8xlarge?"),
        ("", "machine,price_per_hour\np3.8xlarge,3\nP3.8xlarge,4", "name of an earlier row"),
        ("", "machine,accelerator,devices\nmine,RTX 4090,1", "mine has no device_gib"),
        ("", "machine,price_per_hour\n", "lists no machine"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, words, table, message):
    own = ["--machine_table", str(table_of(tmp_path, table))] if table else []
    assert main(["estimate", *words.split(), *own]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out and len(err.splitlines()) == 1


def test_a_dry_run_plans_for_another_machine_without_data_or_tensorflow(processes):
    words = "-X importtime -m trainer train --dry_run --machine tpu-v2-8 --json --gin_file"
    job = processes.program(sys.executable, *words.split(), "recipes/rsb_a2.gin")
    plan = job.result()
    assert not re.search(r" tensorflow$", job.err, re.M)
    chosen = [plan[key] for key in ("strategy", "replicas", "accumulation_steps", "resize_on")]
    assert chosen == ["tpu", 8, 2, "host"]
    commands = {"launch": None, "train_arguments": None}
    assert plan["estimate"] == row("tpu-v2-8", files=["recipes/rsb_a2.gin"]) | commands
    assert "assumed, not read" in job.err and "$4.50 an hour" in job.err


def test_a_dry_run_reads_the_data_and_judges_it_by_that_machines_memory(folders, tmp_path):
    trainer.prepare(folders, tmp_path / "decoded", decoded=True)
    config = runs.config(tmp_path / "decoded", tmp_path / "run", {"Recipe.batch_size": 16})
    table = table_of(tmp_path, "machine,like,host_gib\nsmall,p3.8xlarge,0.0001\n")
    plans = [
        trainer.train(config, dry_run=True, machine=name, machine_table=table)
        for name in ("p3.8xlarge", "small")
    ]
    assert [plan["fits_memory"] for plan in plans] == [True, False]
    assert (plans[0]["train_images"], plans[0]["device"], plans[0]["replicas"]) == (48, "V100", 4)
    assert plans[0]["estimate"]["hours"] is None  # Nothing is known of this network.
    assert not (tmp_path / "run").exists()


def test_training_for_a_machine_does_not_fall_back_to_the_cpu(folders, tmp_path, capsys):
    words = ["train", "--machine", "p3.8xlarge", *flags(runs.bindings(folders, tmp_path))]
    assert main(words) == 2
    assert "Add --dry_run to plan for it" in capsys.readouterr().err
    assert main([*words, "--gin_param", "Runtime.device=cpu"]) == 0
    assert "$12.24 an hour" in capsys.readouterr().err
    summary = runs.read_json(tmp_path / "summary.json")
    assert math.isclose(summary["dollars"], summary["billed_seconds"] / 3600 * 12.24)
    with pytest.raises(UsageError, match="Name its row with --machine"):
        trainer.train(runs.config(folders, tmp_path), machine_table="mine.csv")


def test_a_run_is_not_billed_at_another_machines_price(folders, tmp_path):
    def check(name, count, bindings=None):
        config = StartingPoint.of(runs.config(folders, tmp_path, bindings), p3.brings(1)).config
        p3.check_is(Hardware("gpu", name, count, 2**34, (7, 0)), config)
        return config.runtime.price_per_hour

    p3 = machine_table()["p3.8xlarge"]
    assert check("Tesla V100-SXM2-16GB", 4) == 12.24
    for other in (("Tesla V100-SXM2-16GB", 8), ("Tesla T4", 4)):
        with pytest.raises(UsageError, match="another machine's price.*Runtime.price_per_hour"):
            check(*other)
    assert check("Tesla T4", 4, {"Runtime.price_per_hour": 3.9}) == 3.9

    # An earlier release only warned, and a run that it billed so goes on.
    stored = runs.read_json(ROOT / "tests/training/stored_run_v1/run/run.json")
    stored["launches"][-1]["hardware"]["devices"] |= {"name": "Tesla T4", "count": 4}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match="another machine's price"):
        check("Tesla T4", 4)
    stored["settings"]["Runtime.price_per_hour"] = 12.24
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert check("Tesla T4", 4) == 12.24


def test_data_that_is_named_is_counted(folders, tmp_path):
    def estimated(data_dir, **counts):
        bindings = {"Input.data_dir": data_dir, "Recipe.batch_size": 16}
        bindings |= {f"Input.{name}": count for name, count in counts.items()}
        found = trainer.estimate(trainer.load_config([], bindings), "p3.8xlarge")
        return found["train_images"], found["validation_images"]

    assert estimated(folders) == (48, 37)
    assert estimated(folders, train_images=500) == (500, 37)
    with pytest.raises(UsageError, match="absent.*without the data, bind Input.train_images"):
        estimated(tmp_path / "absent")
    assert estimated(tmp_path / "absent", train_images=500, validation_images=70) == (500, 70)
