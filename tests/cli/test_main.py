import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support import runs
from tests.support.processes import ROOT, flags
from trainer.cli.main import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --model-dir {tmp}/run", "Pass --data_dir"),
        ("train --data-dir {data}", "Pass --model_dir"),
        ("train --data_dir {tmp}/nowhere --model_dir {tmp}/run", "There is no folder"),
        ("train --data_dir {tmp} --model_dir {tmp}/run", "is empty"),
        ("train --data_dir {data} --model_dir /dev/null/run", "Cannot write to /dev/null/run"),
        ("train --data_dir {data} --dry-run", "1024 is more than the 48 training images"),
        ("train --gin_params Runtime.num_devices=3", "does not divide among 3 replicas"),
        ("train --gin_bindings=Recipe.epoks=3", "Did you mean Recipe.epochs?"),
        ("train --gin_param Recipe.seed=1 Recipe.epochs=3", "a flag of its own"),
        ("train --datadir x", "Did you mean --data_dir?"),
        ("evaluate --data_dir {data} --model_dir {tmp}", "There is no run in"),
        ("fly", "invalid choice"),
    ],
)
def test_bad_input_exits_2_without_tensorflow(folders, tmp_path, processes, words, message):
    words = words.format(tmp=tmp_path, data=folders).split()
    job = processes.program(sys.executable, "-X", "importtime", "-m", "trainer", *words, "--json")
    assert message in job.result(2)["error"]
    lines = job.err.splitlines()
    assert [line for line in lines if not line.startswith("import time")] == [
        f"Error: {job.result(2)['error']}"
    ]
    assert not [line for line in lines if line.endswith((" tensorflow", " ml_dtypes"))]
    assert not list(tmp_path.iterdir())


def test_help(processes):
    job = processes.program(sys.executable, "-X", "importtime", "-m", "trainer", "train", "--help")
    assert "--gin_file" in job.ends_with(0).out
    assert "tensorflow" not in job.err and "pydantic" not in job.err


def test_flags_beat_bindings_and_the_result_names_tensorboard(folders, tmp_path, capsys):
    words = ["train", *flags(runs.bindings("/nowhere", tmp_path)), "--data_dir", str(folders)]
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert "on 37 validation images" in out
    assert f"tensorboard --logdir {tmp_path}" in out
    assert "Epoch 2/2" in err and "\x1b" not in err

    assert main([*words, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == runs.read_json(tmp_path / "summary.json")
    assert "already finished" in err


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(folders, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "trainer", "train", *flags(runs.bindings(folders, tmp_path))]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stderr=terminal, stdout=terminal, cwd=ROOT, env=env) as job:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # The terminal closes with the process.
            while True:
                shown += os.read(screen, 4096)
    assert job.returncode == 0
    assert "━" in shown.decode()
