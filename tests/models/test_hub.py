"""Weights from Hugging Face: revisions, the cache and licences."""

import os

import huggingface_hub
import pytest
import yaml

import trainer
from tests.support import data, runs, torch_style
from tests.support.hub import FIRST, NAME, SECOND, failure, model
from trainer.errors import UsageError
from trainer.models import pretrained


def test_only_a_name_goes_to_hugging_face(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "timm").mkdir()
    for path in ("runs/mistyped", "absent/model.safetensors", "absent/model.h5", "word", "a/b/c"):
        with pytest.raises(UsageError, match="There is no file"):
            pretrained.load(path)
    assert not served.asked
    assert pretrained.load(f"hf_hub:{NAME}").name == "resnet18" and served.asked == [NAME]


def test_failures_are_named_and_a_rate_limit_is_waited_out(served):
    for errors, message in (
        ([failure(404)], r"Cannot get timm/resnet18.mine .*: 404 Error\. Check"),
        ([failure(403, huggingface_hub.errors.GatedRepoError)], "Ask for access"),
        ([failure(429)] * 4, "limits the rate"),
    ):
        served.failures = errors
        with pytest.raises(UsageError, match=message):
            pretrained.load(NAME)
    served.failures = [failure(429)] * 3
    assert pretrained.load(NAME).classes == data.CLASSES


def test_what_cannot_be_used_is_refused_before_its_tensors_are_fetched(served):
    served.download_fails = True
    served.commits[FIRST] = {"model.safetensors": b""}
    with pytest.raises(UsageError, match="cannot be computed exactly"):
        pretrained.load("timm/resnetaa18.in1k")
    served.commits[FIRST] = {"pytorch_model.bin": b""}
    with pytest.raises(UsageError, match="Its pytorch_model.bin is a pickle"):
        pretrained.load(NAME)


def test_all_files_are_of_one_revision_and_the_cache_serves_when_the_hub_fails(served, caplog):
    def loaded():
        found = pretrained.load(NAME)
        kernel = torch_style.state_dict(3, int(found.settings["Input.mean"][0] * 10))["fc.weight"]
        assert (found.variables["fc/kernel"] == kernel.T).all()
        return found.credits[0].revision

    served.commits[SECOND] = model(0.2, "license: mit")
    assert loaded() == FIRST and "did not serve" not in caplog.text
    served.failures = [failure(500)]
    assert loaded() == FIRST and "did not serve timm/resnet18.mine (500 Error)" in caplog.text
    served.download_fails = True  # The second revision's description arrives, and no more.
    assert loaded() == loaded() == FIRST
    served.download_fails = False
    assert loaded() == SECOND


def front_matter(export):
    return yaml.safe_load((export / "README.md").read_text().split("---\n")[1])


def test_licences_reach_the_plan_and_the_card_through_runs_and_exports(served, folders, tmp_path):
    short = {"Input.data_dir": folders, "Recipe.epochs": 1, "Run.log_images": False}
    taught = short | {"Model.weights": NAME, "Recipe.teacher": "timm/resnet18.teacher@" + SECOND}
    served.commits[SECOND] = model(0.2, "license: other\r\nlicense_name: Tight-1")
    summary = trainer.train(trainer.load_config([], taught | {"Run.model_dir": tmp_path / "run"}))
    stored = runs.read_json(tmp_path / "run/run.json")["credits"]
    assert [(one["role"], one["revision"]) for one in stored] == [
        ("weights", FIRST),
        ("teacher", SECOND),
    ]

    of_run = trainer.load_config([], {"Run.model_dir": tmp_path / "run"})
    trainer.export(of_run, tmp_path / "out", "safetensors")
    facts, card = front_matter(tmp_path / "out"), (tmp_path / "out/README.md").read_text()
    assert (facts["license"], facts["license_name"]) == ("other", "cc-by-nc-4.0-and-tight-1")
    assert (facts["base_model"], facts["pipeline_tag"]) == (NAME, "image-classification")
    [result] = huggingface_hub.ModelCard(card).data.eval_results[:1]
    assert (result.metric_type, result.metric_value) == ("accuracy", round(summary["top_1"], 4))
    assert (
        f"teacher's weights are from timm/resnet18.teacher at revision {SECOND}: tight-1." in card
    )

    for weights in (tmp_path / "run", tmp_path / "out"):
        plan = trainer.train(
            trainer.load_config([], short | {"Model.weights": weights}), dry_run=True
        )
        assert [one["licences"] for one in plan["credits"]] == [["cc-by-nc-4.0"], ["tight-1"]]


@pytest.mark.parametrize(
    ("readme", "licence", "said"),
    [
        ("license: apache-2.0", "apache-2.0", ": apache-2.0."),
        ("[", "unknown", "no licence is known"),
    ],
)
def test_a_card_gives_the_licence_or_says_that_it_is_unknown(tmp_path, readme, licence, said):
    for name, content in model(0.1, readme).items():
        data.write(tmp_path / "private/mine" / name, content)
    config = trainer.load_config([], {"Model.weights": tmp_path / "private/mine"})
    trainer.export(config, tmp_path / "out", "safetensors")
    assert front_matter(tmp_path / "out") == {
        "license": licence,
        "pipeline_tag": "image-classification",
    }
    card = (tmp_path / "out/README.md").read_text()
    assert said in card and f"private{os.sep}" not in card
