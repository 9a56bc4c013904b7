"""The examples and the Python functions, in a real kernel."""

import sys

import nbformat
import pytest
from safetensors.numpy import save_file

import trainer
from tests.support import data, null_gpus, runs, torch_style
from tests.support.processes import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.ipynb"))


def executed(processes, notebook, folder, parameters=None, gpu=None):
    """Every output of every cell."""
    lines = [f"{name} = {value!r}" for name, value in (parameters or {}).items()]
    words = ["-m", "tests.support.kernel", notebook, folder / "executed.ipynb", *lines]
    env = {"TMPDIR": str(folder), "PYTHONPATH": str(ROOT)}
    if gpu:
        job = null_gpus.start(processes, gpu, *words, harness=["--python"], env=env)
    else:
        job = processes.program(sys.executable, *words, env=env)
    assert job.popen.wait() == 0, job.err
    return [cell.get("outputs", []) for cell in nbformat.read(folder / "executed.ipynb", 4).cells]


def pages(outputs):
    return [
        one.data["text/html"]
        for one in outputs
        if one.output_type == "execute_result" and "text/html" in one.data
    ]


def test_the_examples_are_stored_without_outputs():
    cells = [cell for path in EXAMPLES for cell in nbformat.read(path, 4).cells]
    assert len(EXAMPLES) == 2 and not any(
        c.get("outputs") or c.get("execution_count") for c in cells
    )


def test_a_result_is_a_dictionary_whose_table_keeps_names_as_text(tmp_path):
    root = data.class_folders(tmp_path / "data", 6, 3)
    data.write(root / "train/red/<img src=x>$a$.doc", b"")
    result = trainer.verify(trainer.load_config([], {"Input.data_dir": root}), tmp_path / "s.png")
    page = result._repr_html_()
    assert isinstance(result, dict) and "6 images" in page and "&lt;img src=x&gt;<span>$" in page
    assert page.count("<img") == 1 and "data:image/png;base64,iVBOR" in page


def test_a_long_table_is_cut_but_keeps_its_notes():
    config = trainer.load_config([], {"Model.name": "resnet152"})  # The benchmark is of another.
    result = trainer.estimate(config, benchmarks=[ROOT / "tests/report/stored_benchmark_v1.json"])
    page = result._repr_html_()
    assert page.count(" hours</td>") == 12 and f"{len(result['machines']) - 12} more" in page
    assert result["notes"] and page.count(">notes<") == len(result["notes"])


@pytest.mark.slow
def test_the_stop_button_saves_in_a_kernel_that_has_keras_3(folders, tmp_path, processes):
    bindings = runs.bindings(folders, tmp_path / "run", {"Runtime.steps_per_loop": 1})
    cells = [
        "import keras, tensorflow as tf\nown = keras.layers.Dense(2)\nown(tf.ones([1, 3]));",
        f"""
import os, signal, time, trainer
class PressTwice(trainer.Callback):
    def on_steps(self, step, metrics):
        for _ in range(2 * (step == 3)):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
config = trainer.load_config([], {bindings!r})
""",
        "trainer.train(config, callbacks=[PressTwice()])",
        "trainer.train(config)",
        "assert trainer.evaluate(config)['step'] == 12 and own(tf.ones([1, 3])).shape == (1, 2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[2].metadata.tags = ["raises-exception"]
    nbformat.write(notebook, tmp_path / "stop.ipynb")
    _, _, stopped, resumed, _ = executed(processes, tmp_path / "stop.ipynb", tmp_path)
    assert (stopped[-1].ename, len(stopped[-1].traceback)) == ("Stopped", 1)
    assert "Resuming from step 3" in "".join(one.get("text", "") for one in resumed)
    assert [one.output_type for one in resumed].count("display_data") == 1
    assert "completed" in pages(resumed)[0]


@pytest.mark.slow
def test_own_pictures(folders, tmp_path, processes):
    save_file(torch_style.state_dict(), weights := tmp_path / "model.safetensors")
    parameters = {"PHOTOS": str(folders / "train"), "WEIGHTS": str(weights), "IMAGE_SIZE": 24}
    outputs = executed(processes, ROOT / "examples/own_pictures.ipynb", tmp_path, parameters)
    verified, trained, scored, exported = (page for own in outputs for page in pages(own))
    assert all("<img" in page for page in (verified, trained, scored))
    assert "cross_validation top_1" in trained and "model.safetensors" in exported


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [None, pytest.param("t4:1", marks=null_gpus.needed)])
def test_first_gpu_run(tmp_path, processes, gpu):
    small = {"DEVICE": "gpu" if gpu else "cpu", "MODEL": "resnet18", "IMAGE_SIZE": 32, "BATCH": 8}
    small |= {"STEPS": 1, "DEMO": {"Model.name": "resnet18", "Recipe.epochs": 0.05}}
    executed(processes, ROOT / "examples/first_gpu_run.ipynb", tmp_path, small, gpu)
    written = runs.read_json(tmp_path / "first_gpu_run.json")
    timed = [(one["precision"], one["fused_layers"], one["status"]) for one in written["results"]]
    mixed = "mixed_float16" if gpu else "float32"
    assert timed == [("float32", False, "ok"), (mixed, False, "ok"), (mixed, True, "ok")]
    assert written["model_garden"]["images_per_second"] > 0 and "top_1" in written["demo"]
