import codecs
import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer import load_config
from trainer.config import Config, operative
from trainer.errors import UsageError
from trainer.storage.shipped import GIN_DIR


def from_text(tmp_path, text, *bindings):
    (tmp_path / "my.gin").write_text(text)
    return load_config([tmp_path / "my.gin"], bindings)


def test_later_ones_win_and_includes_are_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.gin").write_text("N = 3\nRecipe.epochs = %N\nRecipe.seed = 1\n")
    (tmp_path / "sub/demo.gin").write_text(
        "include 'demo.gin'\ninclude 'base.gin'\nRecipe:\n  seed = 2\n  momentum = 0.5\n"
    )
    config = load_config(["sub/demo.gin", "hardware/tpu_vm.gin"], ["N = 7", "Recipe.momentum=0.25"])
    assert (config.recipe.epochs, config.recipe.seed, config.recipe.momentum) == (7, 2, 0.25)
    assert (config.input.image_size, config.runtime.strategy) == (32, "tpu")
    assert load_config() == Config(), "nothing is left over"


def test_the_defaults_are_the_tpu_2018_recipe():
    assert load_config(["recipes/tpu_2018.gin"]) == Config()


@pytest.mark.parametrize("path", sorted(GIN_DIR.rglob("*.gin")), ids=lambda path: path.name)
def test_shipped_files_load_and_change_something(path):
    assert load_config([str(path.relative_to(GIN_DIR))]).bound


@pytest.mark.parametrize(
    "encode",
    [
        lambda t: codecs.BOM_UTF8 + t.encode(),
        lambda t: t.encode("utf-16"),
        lambda t: t.encode("cp1252"),
    ],
)
def test_saved_on_windows(tmp_path, encode):
    (tmp_path / "my.gin").write_bytes(encode("Recipe.epochs = 4\r\nInput.data_dir = 'é'\r\n"))
    config = load_config([tmp_path / "my.gin"])
    assert (config.recipe.epochs, config.input.data_dir) == (4, "é")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\nRecipe.epoch = 3",
            "line 2: There is no setting Recipe.epoch. Did you mean Recipe.epochs?",
        ),
        ("Recipie.epochs = 3", "Did you mean Recipe.epochs?"),
        ("Runtime.batch_size = 3", "Did you mean Recipe.batch_size?"),
        ("train/Recipe.epochs = 3", "Did you mean Recipe.epochs?"),
        ("EPOCHS = 3\nRecipe.epochs = %EPOCS", "%EPOCS is not defined. Did you mean %EPOCHS?"),
        (
            "EPOCHS = 3\nRecipe.epochs = %EPOCHS\nEPOCS = 4",
            "macro EPOCS, so it would have no effect. Did you mean EPOCHS?",
        ),
        ("Input.randaugment = 9", "Input.randaugment. docs/configuration.md lists them all."),
        ("Recipe.warmup = 9", "Did you mean Recipe.warmup_epochs?"),
        ("Recipe.epochs = 1e308", "Recipe.epochs = 1e+308 is beyond the limits"),
        pytest.param("Recipe.epochs = " + "[" * 5000, "my.gin nests brackets", id="brackets"),
        pytest.param(
            "".join(f"A{n} = [%A{n + 1}, %A{n + 1}]\n" for n in range(40))
            + "A40 = 1\nRun.callbacks = %A0",
            "used 10,000 times",
            id="macros",
        ),
        ("batch_size = 4", "Did you mean Recipe.batch_size?"),
        ("A = %A\nRecipe.epochs = %A", "defined by itself"),
        ("Recipe.batch_size = '64'", "Write Recipe.batch_size = 64."),
        ("Recipe.batch_size = 0", "a whole number (at least 1)"),
        ("Recipe.batch_size = True", "a whole number"),
        ("Recipe.batch_size = 1,024", "cannot read"),
        ("Recipe.momentum = 1.5", "a number (at least 0, below 1)"),
        ("Recipe.epochs = 1e999", "a number (at least 0)"),
        ("Runtime.xla = 'False'", "Write Runtime.xla = False."),
        ("Runtime.xla = true  # fast", "Write: Runtime.xla = True"),
        ("Input.data_dir = /data/imagenet", "Write: Input.data_dir = '/data/imagenet'"),
        ("Model.name = \u201cresnet18\u201d", "Write: Model.name = 'resnet18'"),
        ("Runtime.precision = 'float16'", "Did you mean"),
        ("Input.crop_area = (1.0, 0.5)", "write (0.5, 1.0)"),
        ("Input.mean = (0.5,\n", "never closed"),
        ("include 'recipes/tpu2018.gin'", "Did you mean recipes/tpu_2018.gin?"),
        ("include 'my.gin'", "includes itself"),
        ("import no_such_module", "cannot import no_such_module"),
        ("Model.builder = @nothing", "cannot find @nothing"),
        ("Runtime.strategy = 'central_storage'\nRuntime.xla = True", "cannot run XLA"),
        (
            "Runtime.strategy = 'central_storage'\nRuntime.precision = 'mixed_float16'",
            "cannot run mixed_float16",
        ),
        ("Runtime.strategy = 'tpu'\nRuntime.precision = 'mixed_float16'", "mixed_bfloat16"),
    ],
)
def test_one_clear_message(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        from_text(tmp_path, text)


def test_a_long_chain_of_includes_is_refused(tmp_path):
    for number in range(1500):
        (tmp_path / f"{number}.gin").write_text(f"include '{number + 1}.gin'")
    with pytest.raises(UsageError, match="/0.gin includes files more than 50 deep"):
        load_config([tmp_path / "0.gin"])


def test_the_command_line_accepts_what_a_shell_leaves():
    bindings = ["Runtime.xla=true", "Model.name=resnet18", "Input.data_dir=gs://a/b c"]
    config = load_config([], bindings)
    assert (config.runtime.xla, config.model.name) == (True, "resnet18")
    assert config.input.data_dir == "gs://a/b c"


def test_a_users_model_keeps_its_own_bindings(tmp_path):
    module = "import gin\n@gin.configurable\ndef make(num_classes, width=1):\n"
    (tmp_path / "own_net.py").write_text(module + "  return num_classes, width")
    text = "import own_net\nModel.builder = @make\nmake.width = %W\nW = 2"
    narrow, wide = from_text(tmp_path, text), from_text(tmp_path, text, "W = 9")
    assert [config.model.builder(num_classes=5) for config in (narrow, wide)] == [(5, 2), (5, 9)]
    assert from_text(tmp_path, operative.to_gin(wide)) == wide != narrow
    with pytest.raises(UsageError, match="widht"):
        from_text(tmp_path, text, "make.widht = 3")


@given(st.text(min_size=1), st.floats(1e-12, 1e6), st.booleans())
def test_the_operative_config_reads_back(path, rate, xla):
    settings = {"Input.data_dir": path, "Recipe.learning_rate": rate, "Runtime.xla": xla}
    config = Config().updated(settings)
    assert load_config([], [operative.to_gin(config)]) == config


def test_configs_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().recipe.epochs = 1


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    documented = {
        f"{section.split()[0]}.{name}"
        for section in page.split("\n## ")
        for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", cell)
    }
    assert documented == set(Config().settings())
