"""From the layers to the settings that a run gets."""

import contextlib
import json
import shutil

import hypothesis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import trainer
from tests.support import backbones, data, runs, torch_style
from trainer.config import operative
from trainer.errors import UsageError
from trainer.runs.starting_point import StartingPoint
from trainer.storage.shipped import GIN_DIR

RECIPES = ["finetune.gin", "demo.gin", *sorted(p.name for p in GIN_DIR.glob("recipes/*.gin"))]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    with pytest.MonkeyPatch.context() as patch:
        backbones.shrink(patch)
        found = {
            name: backbones.save(
                root / name, name, backbones.state_dict(name), label_names=data.CLASSES
            )
            for name in (backbones.DINOV2, backbones.CONVNEXT)
        }
        (root / "resnet").mkdir()
        save_file(torch_style.state_dict(3), root / "resnet/model.safetensors")
        (root / "resnet/config.json").write_text(json.dumps({"label_names": data.CLASSES}))
        yield found | {"resnet18": str(root / "resnet"), None: None}


def resolved(files, bindings, machine=None):
    return StartingPoint.of(trainer.load_config(files, bindings), machine).with_weights().config


def shipped(name):
    return next(GIN_DIR.rglob(name))


def edited_copy(name, folder):
    return data.write(folder / "mine.gin", b"# My own.\n" + shipped(name).read_bytes())


@pytest.mark.parametrize("name", RECIPES)
def test_a_copy_of_a_recipe_means_what_the_original_does(name, weights, tmp_path):
    for network in ("resnet18", None):
        bindings = {"Model.weights": weights[network], "Recipe.teacher": weights["resnet18"]}
        bindings |= {"Model.name": "resnet18"}
        assert resolved([edited_copy(name, tmp_path)], bindings) == resolved([name], bindings)


def test_a_copy_of_finetune_gin_takes_the_rates_of_the_weights(weights, tmp_path, folders):
    bindings = {"Model.weights": weights[backbones.DINOV2], "Input.data_dir": folders}
    plan = trainer.train(
        trainer.load_config([edited_copy("finetune.gin", tmp_path)], bindings), dry_run=True
    )
    assert (plan["peak_learning_rate"], plan["epochs"], plan["batch_size"]) == (1e-5, 5, 16)
    assert plan["automatic"]["Recipe.head_rate_factor"] == 100


@pytest.mark.parametrize(
    ("has_weights", "expected"),
    [(False, (300, 2048, 2e-3, 0.02, "torchvision")), (True, (10, 32, 1e-3, 0.05, "squeezed"))],
)
def test_distilling_has_the_length_of_fine_tuning_only_with_weights(weights, has_weights, expected):
    resnet = weights["resnet18"]
    bindings = {"Recipe.teacher": resnet, "Model.weights": resnet if has_weights else None}
    config = resolved(["distill.gin"], bindings)
    recipe = config.recipe
    facts = recipe.epochs, recipe.batch_size, recipe.learning_rate, recipe.weight_decay
    assert (*facts, config.input.crop_sampler) == expected
    assert (config.input.cutmix_alpha, recipe.teacher_weight) == (1, 0.8333)


def test_a_fine_tuned_student_sees_no_finer_pixels_than_its_teacher(weights):
    bindings = {"Model.weights": weights["resnet18"], "Recipe.teacher": weights[backbones.CONVNEXT]}
    assert resolved(["distill.gin"], bindings).input.image_size == 32
    assert resolved([], bindings | {"Input.image_size": 64}).input.image_size == 64
    assert resolved([], bindings | {"Model.weights": None}).input.image_size == 224


def test_a_machines_price_beats_that_of_an_overlay_wherever_it_lies(tmp_path):
    for file in ("hardware/p3_8xlarge.gin", edited_copy("p3_8xlarge.gin", tmp_path)):
        spot = {"Runtime.price_per_hour": 4}
        assert resolved([file], {}).runtime.price_per_hour == 12.24
        assert resolved([file], {}, spot).runtime.price_per_hour == 4
        assert resolved([file], {"Runtime.price_per_hour": 9}, spot).runtime.price_per_hour == 9


BINDINGS = st.fixed_dictionaries(
    {},
    optional={
        "Recipe.optimizer": st.sampled_from(["sgd", "lars", "adamw"]),
        "Recipe.learning_rate": st.sampled_from(["auto", 1e-4, 2e-3]),
        "Recipe.epochs": st.sampled_from(["auto", 3, 0.5]),
        "Recipe.batch_size": st.sampled_from(["auto", 64]),
        "Recipe.schedule": st.sampled_from(["step", "linear"]),
        "Recipe.loss": st.just("cross_entropy"),
        "Recipe.fine_tuning": st.booleans(),
        "Input.image_size": st.sampled_from(["auto", 224, 448]),
        "Input.eval_transform": st.sampled_from(["whole", "crop_first"]),
        "Input.augment": st.sampled_from([None, "trivial_augment"]),
        "Input.data_dir": st.just("some/photos"),
    },
)


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(RECIPES), max_size=2),
    st.sampled_from([None, "resnet18", backbones.DINOV2, backbones.CONVNEXT]),
    BINDINGS,
)
def test_the_operative_config_resolves_to_the_same_from_any_folder(
    weights, tmp_path_factory, files, network, bindings
):
    bindings |= {"Model.weights": weights[network], "Model.name": network} if network else {}
    try:
        config = resolved(files, bindings)
    except UsageError:
        hypothesis.reject()
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "stored.gin").write_text(operative.to_gin(config))
    with contextlib.chdir(elsewhere):
        assert resolved(["stored.gin"], {}) == config


@pytest.mark.parametrize(
    "bindings",
    [
        {"Recipe.momentum": 0.8, "Recipe.optimizer": "adamw", "Recipe.learning_rate": 1e-3},
        {"Recipe.adam_betas": (0.5, 0.9)},
        {"Recipe.lars_trust": 0.01},
        {"Recipe.decay_epochs": (1, 2), "Recipe.schedule": "cosine"},
        {"Recipe.final_learning_rate": 0.01},
        {"Recipe.sam_every_steps": 5},
        {"Recipe.target_threshold": 0.2},
        {"Recipe.resize_epochs": (1, 2)},
        {"Input.augment_magnitude": 3, "Input.augment": "trivial_augment"},
        {"Input.eval_crop_fraction": 0.9, "Input.eval_transform": "whole"},
        {"Model.batch_norm_momentum": 0.5, "Model.name": "convnext_tiny"},
        {"Runtime.parameter_device": "gpu"},
    ],
    ids=lambda bindings: next(iter(bindings)),
)
def test_a_value_without_effect_is_refused_by_name(bindings, folders, tmp_path):
    paths = {"Input.data_dir": folders, "Run.model_dir": tmp_path / "run"}
    with pytest.raises(UsageError, match=f"{next(iter(bindings))} = .* has no effect with"):
        trainer.train(trainer.load_config([], bindings | paths))
    assert not (tmp_path / "run").exists()


def test_a_later_layer_may_make_a_value_moot(weights):
    adamw = {"Recipe.optimizer": "adamw", "Recipe.learning_rate": 1e-3}
    assert resolved(["lars.gin"], adamw).recipe.optimizer == "adamw"
    assert resolved(["rsb_a2.gin"], {"Recipe.loss": "cross_entropy"}).recipe.threshold is None
    # Here the earlier layer is the one that rules the value out.
    with pytest.raises(UsageError, match="Recipe.momentum = 0.5 has no effect"):
        resolved([], {"Model.weights": weights["resnet18"], "Recipe.momentum": 0.5})


def test_the_evaluations_transform_does_not_override_a_sampler_that_is_named():
    whole = {"Input.eval_transform": "whole"}
    assert resolved([], whole).input.crop_sampler == "squeezed"
    assert resolved(["cosine.gin"], whole).input.crop_sampler == "torchvision"


@pytest.fixture(scope="module")
def begun(folders, tmp_path_factory):
    run = tmp_path_factory.mktemp("begun")
    config = runs.config(folders, run, {"Input.eval_transform": "whole"})
    trainer.train(config, callbacks=[runs.StopAfterAnEpoch()])
    return run


def test_a_dry_run_refuses_what_a_resume_would_and_writes_nothing(begun, folders, tmp_path):
    def dry_run(data_dir, changes):
        config = runs.config(data_dir, begun, {"Input.eval_transform": "whole"} | changes)
        return trainer.train(config, dry_run=True)

    before = {path: path.stat().st_mtime_ns for path in begun.rglob("*")}
    assert dry_run(folders, {})["total_steps"] == 12
    with pytest.raises(UsageError, match="Recipe.seed: was 0, now 1"):
        dry_run(folders, {"Recipe.seed": 1})
    with pytest.raises(UsageError, match="training images: was 48, now 24"):
        dry_run(data.class_folders(tmp_path / "fewer", train=24), {})
    with pytest.raises(UsageError, match="no steps left"):
        two = shutil.copytree(folders, tmp_path / "two", ignore=shutil.ignore_patterns("red"))
        dry_run(two, {"Recipe.epochs": 0.5, "Run.allow_changes": True})
    assert before == {path: path.stat().st_mtime_ns for path in begun.rglob("*")}


def test_a_run_whose_sampler_was_overridden_goes_on_with_the_crops_that_it_had(
    begun, folders, tmp_path
):
    """Until Recipe.fine_tuning came, eval_transform = 'whole' overrode any sampler."""
    bindings = {"Input.eval_transform": "whole", "Input.crop_sampler": "torchvision"}
    bindings["Recipe.lars_trust"] = 0.5  # This had no effect, and was not refused.
    run = shutil.copytree(begun, tmp_path / "run")
    description = runs.read_json(run / "run.json")
    del description["settings"]["Recipe.fine_tuning"]
    description["settings"] |= bindings
    description["sources"] |= dict.fromkeys(bindings, "user")
    (run / "run.json").write_text(json.dumps(description))
    text = (run / "operative_config.gin").read_text().replace("'squeezed'", "'torchvision'")
    (tmp_path / "old.gin").write_text(text.replace("Recipe.fine_tuning = False\n", ""))
    assert resolved([tmp_path / "old.gin"], {}).input.crop_sampler == "squeezed"

    straight = runs.train(folders, tmp_path / "straight", {"Input.eval_transform": "whole"})
    for _ in range(2):
        assert runs.train(folders, run, bindings)["weights_sha256"] == straight["weights_sha256"]
