import csv
import html.parser
import json
import shutil
import sys
from pathlib import Path

import pytest

from trainer.cli.main import main
from trainer.report.content import Column, Table

STORED_RUN = Path(__file__).parents[1] / "training/stored_run_v1/run"


def cell(rate, **differing):
    fields = {"model": "resnet50", "batch_size": 64, "precision": "float32", "devices": 1}
    fields |= {"update": "auto", "data": "synthetic", "input_threads": "auto"} | differing
    return fields | {"cell": fields, "status": "ok", "images_per_second": rate, "image_size": 224}


def benchmark_file(path, *results):
    hardware = {"devices": {"kind": "gpu", "name": "V100", "count": 4}, "cpu_cores": 32, "cpu": "X"}
    content = {
        "format_version": 1,
        "started_at": "2026-01-02",
        "hardware": hardware,
        "versions": {},
    }
    path.write_text(json.dumps(content | {"settings": {}, "results": results}))
    return path


def run_folder(path, accuracies, **settings):
    """An epoch takes half an hour of training in 36 minutes, at $10 an hour."""
    shutil.copytree(STORED_RUN, path)
    epochs = [
        {"epoch": n, "step": n, "learning_rate": 0, "skipped_steps": 0, "train": None}
        | {"train_seconds": 1800 * n, "billed_seconds": 2160 * n}
        | {"train_dollars": 5 * n, "dollars": 6 * n}
        | {"validation": {"loss": 1, "top_1": top_1, "top_5": 1, "images": 5}}
        for n, top_1 in enumerate(accuracies, start=1)
    ]
    (path / "history.json").write_text(json.dumps({"format_version": 1, "epochs": epochs}))
    description = json.loads((path / "run.json").read_text())
    description["settings"] |= settings
    (path / "run.json").write_text(json.dumps(description))
    return path


@pytest.fixture
def report(tmp_path, capsys):
    def make(*words, code=0):
        assert (
            main(["report", *map(str, words), "--output", str(tmp_path / "out"), "--json"]) == code
        )
        result = json.loads(capsys.readouterr().out)
        return result["error"] if code else {k: t["rows"] for k, t in result["tables"].items()}

    return make


def column(rows, key):
    return [row[key] for row in rows]


def test_the_studys_inputs_give_its_figures(report):
    tables = report("--published")
    tpu, _, gpus, _ = tables["published_speed"]
    assert [round(row["per_dollar"]) for row in (tpu, gpus)] == [476, 256]
    assert round(gpus["per_reserved_dollar"]) == 372
    points = tables["published_accuracy"]
    assert [round(dollars) for dollars in column(points, "train_dollars")[:2]] == [55, 73]
    assert column(points, "epoch") == [64, 86, 84]
    assert set(column(points, "measured_by")) == {"RiseML, April 2018"}
    assert len(tables["published_models"]) == 207


def test_every_comparison(report, tmp_path):
    before = benchmark_file(
        tmp_path / "before.json",
        cell(400),
        cell(1440, devices=4),
        cell(500, batch_size=256),
        cell(2160, batch_size=256, devices=4),
        cell(800, precision="mixed_float16"),
        cell(2796, precision="mixed_float16", devices=4, data="real"),
        cell(3495, precision="mixed_float16", devices=4),
    )
    after = benchmark_file(tmp_path / "after.json", cell(440))
    tables = report(before, after, "--price", "before=6.7/3.35", "--gin_param", "Recipe.epochs=64")
    assert column(tables["by_devices"], "efficiency")[:2] == pytest.approx([1, 0.9])
    assert column(tables["by_batch_size"], "batch_size") == [64, 256, 64, 256]
    assert column(tables["real_against_synthetic"], "ratio") == pytest.approx([0.8])
    assert column(tables["mixed_against_float32"], "ratio") == pytest.approx([2, 3495 / 1440])
    assert column(tables["large_against_small_batch"], "ratio") == pytest.approx([1.25, 1.5])
    assert column(tables["before_and_after"], "ratio") == pytest.approx([1.1])
    assert column(tables["per_dollar"], "per_reserved_dollar") == pytest.approx(
        [3495 / 3.35, 2796 / 3.35]
    )
    real, _, unpriced = tables["projection"]
    assert (real["data"], round(real["hours"], 1), round(real["dollars"])) == ("real", 8.1, 55)
    assert unpriced["dollars"] is None, "a price is never guessed"
    with open(tmp_path / "out/before_and_after.csv", newline="") as file:
        assert float(next(csv.DictReader(file))["ratio"]) == pytest.approx(1.1)
    assert "1.10×" in (tmp_path / "out/report.md").read_text()

    report(after)
    assert not (tmp_path / "out/before_and_after.csv").exists()


def test_time_and_dollars_to_the_target(report, tmp_path):
    fast = run_folder(tmp_path / "fast", [0.5, 0.757, 0.75, 0.77], **{"Recipe.seed": 5})
    slow = run_folder(tmp_path / "slow", [0.5, 0.7569])
    tables = report(fast, slow, "--target", "75.7%")
    reached, missed = tables["to_target"]
    assert list(reached.values()) == ["fast", 2, 1, 1.2, 10, 12, None]
    assert set(missed.values()) == {"slow", "not reached", None}
    assert tables["differences"] == [{"setting": "Recipe.seed", "run:fast": "5", "run:slow": "0"}]
    [repriced] = report(fast, "--price", "p3.8xlarge", "--target", "0.76")["to_target"]
    assert repriced["dollars"] == pytest.approx(2.4 * 12.24)


def test_names_stay_text_and_the_page_stands_alone(tmp_path, processes):
    name = "=1+1 <script>|*x* [a](b) $\\frac$"
    inputs = [run_folder(tmp_path / name, [0.5]), run_folder(tmp_path / "_other", [0.6])]
    inputs.append(benchmark_file(tmp_path / "@b.json", cell(1, model="<img src=x>")))
    job = processes.program(
        *(sys.executable, "-X", "importtime", "-m", "trainer", "report", *inputs),
        *("--published", "--output", tmp_path / "out"),
    ).ends_with(0)
    assert " tensorflow" not in job.err

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out/report.html").read_text())
    assert name in texts and "<img src=x>" in texts
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 5 and all(source.startswith("data:image/svg") for source in sources)
    markdown = (tmp_path / "out/report.md").read_text()
    assert r"=1+1 &lt;script&gt;\|\*x\* \[a\](b) \$\\frac\$" in markdown
    for path in (tmp_path / "out").glob("*.csv"):
        with open(path, newline="") as file:
            assert not [
                text for row in csv.reader(file) for text in row if text.startswith(("=", "@"))
            ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2}', "Upgrade resnet-trainer"),
        ('{"format_version": 1, "res', "not valid JSON"),
        ('{"format_version": 1}', "started_at: field required"),
        ("[]", "no format_version"),
    ],
)
def test_a_damaged_or_newer_file(report, tmp_path, content, message):
    (tmp_path / "b.json").write_text(content)
    assert message in report(tmp_path / "b.json", code=2)


def test_other_bad_input(report, tmp_path):
    assert "not a run folder" in report(tmp_path, code=2)
    assert "is not a price" in report(STORED_RUN, "--price", "12,24", code=2)
    assert "Did you mean run" in report(STORED_RUN, "--price", "rnu=1", code=2)


def test_a_stored_benchmark_of_format_1_opens(report):
    rows = report(Path(__file__).with_name("stored_benchmark_v1.json"))["throughput"]
    assert column(rows, "data") == ["synthetic", "input_only"]
    assert all(rate > 0 for rate in column(rows, "images_per_second"))


def test_unlike_cells_are_not_compared(report, tmp_path):
    small = benchmark_file(tmp_path / "small.json", cell(900) | {"image_size": 32})
    assert "before_and_after" not in report(benchmark_file(tmp_path / "a.json", cell(100)), small)
    other = benchmark_file(tmp_path / "b.json", cell(800, devices=2))
    assert column(report(tmp_path / "a.json", other)["by_devices"], "efficiency") == [1, 4]
    other.write_text(other.read_text().replace('"cpu_cores": 32', '"cpu_cores": 96'))
    assert "by_devices" not in report(tmp_path / "a.json", other)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_seeds_are_pooled_and_only_imagenet_has_a_target_of_its_own(report, tmp_path):
    folders = []
    for name, seed, rate, top_1 in (
        ("a", 0, 1, 0.7),
        ("b", 1, 1, 0.76),
        ("c", 2, 1, 0.79),
        ("d", 3, 2, 0.1),
    ):
        folders.append(
            run_folder(
                tmp_path / name, [0.8, top_1], **{"Recipe.seed": seed, "Recipe.learning_rate": rate}
            )
        )
        edit(
            tmp_path / name / "summary.json",
            status="completed",
            top_1=top_1,
            best_top_1=0.8,
            notes=["Run `prepare`."],
        )
    tables = report(*folders)
    [pooled] = tables["seeds"]
    assert (pooled["runs"], pooled["mean_top_1"]) == ("a, b, c", pytest.approx(0.75))
    assert pooled["stdev_top_1"] == pytest.approx(0.0021**0.5)
    page = (tmp_path / "out/report.html").read_text()
    assert "to_target" not in tables
    assert not any(text in page for text in ("75.7", "`", "op-5"))
    assert all(text in page for text in ("Best top-1", "Last top-1", 'alt="Validation loss"'))

    data = json.loads((folders[0] / "run.json").read_text())["data"]
    edit(
        folders[0] / "run.json",
        data=data | {"classes": list(map(str, range(1000))), "train_images": 1_281_167},
    )
    assert [(row["run"], row["epoch"]) for row in report(*folders)["to_target"]] == [("a", 1)]


def test_each_timed_model_is_projected_or_the_report_says_why_not(report, tmp_path):
    file = benchmark_file(tmp_path / "b.json", cell(1000, model="@my.net") | {"image_size": 64})
    edit(file, hardware={"devices": {"kind": "cpu"}, "cpu_cores": 1, "cpu": "X"})
    tables = report(file)
    [row] = tables["projection"]
    assert (row["model"], row["image_size"], round(row["hours"])) == ("@my.net", 64, 32)
    assert tables["sources"][0]["machine"] == "1 core of X"
    assert "projection" not in report(file, "--gin_file", "recipes/rsb_a2.gin")
    assert "since it timed @my.net at 64 px" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("hours", "text"), [(8.4e-05, "0.000084"), (0.031, "0.031"), (1234.5, "1,234.50")]
)
def test_small_amounts_keep_two_digits_without_an_exponent(hours, text):
    assert Table("", "", [Column("hours", "", "{:,.2f}")], [{"hours": hours}]).shown()[1] == [
        [text]
    ]
