"""The hours and dollars to come, and the limits on them."""

import logging
import time

import pytest

import trainer
from tests.support import runs
from trainer.config import Runtime
from trainer.errors import UsageError
from trainer.estimates.costing import devices_of
from trainer.estimates.workload import assumed_data
from trainer.machines import machine_table
from trainer.monitor import Monitor
from trainer.planning.plan import make_plan
from trainer.runs import forecast
from trainer.runs.run import LoopResult, Run
from trainer.runtime.cluster import Cluster
from trainer.runtime.peers import Peers
from trainer.runtime.signals import StopRequest
from trainer.runtime.worker import Worker

# Ten epochs of a hundred steps.
SETTINGS = {
    "Recipe.epochs": 10,
    "Recipe.batch_size": 100,
    "Input.train_images": 10_000,
    "Input.validation_images": 3000,
    "Runtime.price_per_hour": 36,
}


@pytest.fixture
def running(tmp_path):
    """Makes a run whose steps and evaluations take as long as the test says."""

    class Running:
        def __init__(self, settings):
            config = trainer.load_config([], SETTINGS | settings | {"Run.model_dir": tmp_path})
            devices = devices_of(machine_table()["p3.8xlarge"], config, Cluster())
            self.run = Run(config, worker, time.monotonic())
            self.run.restore(make_plan(config, devices, assumed_data(config)))
            self.forecast = self.run.forecast

        def train(self, steps, seconds):
            """Returns the seconds left."""
            self.run.record_steps(LoopResult(steps, [0] * 4, seconds, 0, 0), 0)
            return self.forecast.hours_left * 3600

    with Worker(Runtime(), StopRequest(), Peers(Cluster()), Monitor()) as worker:
        yield Running


def test_steps_and_evaluations_to_come_are_counted(running):
    job = running({"Run.eval_every_epochs": 4})
    assert job.forecast.time_left is None
    # After epochs 4, 8 and 10, each at first a third of the time of 30 steps.
    assert job.train(50, seconds=100) == pytest.approx(950 * 2 + 3 * 20)
    job.forecast.evaluation_seconds = 7
    assert job.train(350, seconds=700) == pytest.approx(1200 + 21)
    job.run.record_epoch(None, None, None)
    assert job.forecast.time_left == "about 0:20:14 and $12.14 left"


def test_larger_images_to_come_take_longer(running):
    sizes = {"Input.start_image_size": 96, "Input.image_size": 192}
    job = running(sizes | {"Recipe.resize_epochs": (45, 45)})
    job.forecast.evaluation_seconds = 0
    assert job.train(100, seconds=100) == pytest.approx(400 + 500 * 4, rel=0.01)


def test_a_slow_start_is_forgotten(running):
    job = running({})
    job.forecast.evaluation_seconds = 0
    left = [job.train(1, seconds=1 if step else 100) for step in range(300)]
    assert left[-1] == pytest.approx(700, rel=0.01)


@pytest.mark.parametrize(("limit", "warnings"), [(30, 1), (40, 0)])
def test_a_limit_that_will_be_hit_is_announced_once(running, monkeypatch, caplog, limit, warnings):
    monkeypatch.setattr(forecast, "_SECONDS_BEFORE_A_WARNING", 0)
    job = running({"Run.max_dollars": limit})
    job.forecast.evaluation_seconds = 0
    for _ in range(3):
        job.train(10, seconds=36)
    said = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert [" and $35." in warning for warning in said] == [True] * warnings


class Clock(trainer.Callback):
    """Each loop takes an hour."""

    def __init__(self, monkeypatch):
        self.now, self.metrics = 0.0, []
        monkeypatch.setattr("trainer.runs.bill.time", self)
        monkeypatch.setattr("trainer.training.preflight.time", self)

    def monotonic(self):
        return self.now

    def on_steps(self, step, metrics):
        self.now += 3600
        self.metrics.append(metrics)


def test_a_limit_stops_after_a_save_and_a_higher_one_resumes(shards, tmp_path, monkeypatch, caplog):
    def train(folder, limits):
        settings = {"Runtime.price_per_hour": 10, "Runtime.steps_per_loop": 1} | limits
        return trainer.train(runs.config(shards, tmp_path / folder, settings), callbacks=[clock])

    clock = Clock(monkeypatch)
    stopped = train("run", {"Run.max_dollars": 25})
    assert (stopped["status"], stopped["step"]) == ("stopped", 3)
    assert "Run.max_dollars = 25" in stopped["stop_reason"]
    assert runs.checkpoint_steps(tmp_path / "run")[-1] == 3
    assert stopped["dollars_left"] == pytest.approx(stopped["hours_left"] * 10)
    assert stopped["hours_left"] > 0

    # A restart, as a spot machine makes at every boot, spends nothing.
    assert train("run", {"Run.max_dollars": 25}) == stopped
    assert len(runs.read_json(tmp_path / "run/run.json")["launches"]) == 1
    # The three hours of the first launch count.
    later = train("run", {"Run.max_hours": 7.5})
    assert (later["step"], "Run.max_hours = 7.5" in later["stop_reason"]) == (8, True)

    done = train("run", {"Run.max_hours": 100})
    assert (done["status"], done["hours_left"], done["dollars_left"]) == ("completed", 0, 0)
    assert done["weights_sha256"] == train("straight", {})["weights_sha256"]
    assert all(one["dollars_left"] > 0 for one in clock.metrics)
    assert len(runs.curves(tmp_path / "run", "train")["system/hours_left"]) == 12
    assert any("Epoch 1/2" in line and line.endswith(" left") for line in caplog.messages)


def test_a_limit_in_dollars_needs_a_price(folders, tmp_path):
    with pytest.raises(UsageError, match="needs the machine's price"):
        runs.train(folders, tmp_path / "run", {"Run.max_dollars": 5})
    assert not (tmp_path / "run").exists()
