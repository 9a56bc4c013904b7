"""The search, on a made-up machine whose best settings are known."""

import itertools

import pytest

import trainer
from tests.benchmark.test_sweep import result
from tests.support import runs
from tests.support.processes import flags
from trainer.benchmark.tuning import Search, Trial, overlay
from trainer.config import Config
from trainer.errors import UsageError


def machine(gains, wobble=(1,), accumulation=4, largest_batch=128):
    wobbles = itertools.cycle(wobble)

    def measure(settings, _limit):
        steps = settings.get("Runtime.accumulation_steps", accumulation)
        rate = 1000 * next(wobbles)
        for key in settings:
            rate *= gains.get(key, 1)
        fits = 256 // steps <= largest_batch
        outcome = result("real", rate if fits else None).model_copy(
            update={"batch_size": 256 // steps, "peak_device_bytes": 1, "stdev": 1.0}
            | ({"run_seconds": [1] * 5} if fits else {"status": "out_of_memory"})
        )
        return Trial(settings, outcome, steps, seconds=10)

    return measure


def test_keeps_real_gains_and_the_largest_batch_that_fits():
    gains = {"Input.prefetch": 1.2, "Input.threads": 1.01, "Runtime.accumulation_steps": 1.1}
    found = Search(Config(), machine(gains | {"Runtime.xla": 0.5}), 1000).run()
    assert found["bindings"] == {"Runtime.accumulation_steps": 2, "Input.prefetch": 16}
    assert (found["gain"], found["largest_batch_that_fitted"]) == (pytest.approx(0.32), 128)
    tuned = trainer.load_config([], [overlay(found)])
    assert (tuned.recipe, tuned.model, tuned.input.prefetch) == (
        Config().recipe,
        Config().model,
        16,
    )
    assert "+32.0%" in overlay(found)


@pytest.mark.parametrize("wobble", [(1, 1.1, 1.15, 0.9), (1, 1, 1.5, *[1] * 20)])
def test_keeps_nothing_from_noise_or_one_lucky_trial(wobble):
    found = Search(Config(), machine({}, wobble), 1000).run()
    assert (found["bindings"], found["gain"]) == ({}, 0)


def test_it_times_the_form_of_the_layers_that_the_race_did_not_choose():
    found = Search(Config(), machine({"Runtime.fused_layers": 1.2, "Runtime.xla": 0.5}), 1000).run()
    assert found["bindings"] == {"Runtime.fused_layers": False}


@pytest.mark.parametrize(("bound", "tried"), [("auto", None), (None, 2)])
def test_it_tries_the_gpus_with_and_without_threads_of_their_own(bound, tried):
    config = Config().updated({"Runtime.gpu_threads": bound})
    found = Search(config, machine({"Runtime.gpu_threads": 1.2}), 1000).run()
    assert runs.bound(trainer.load_config([], [overlay(found)])) == {"Runtime.gpu_threads": tried}


def test_stays_within_its_budget_and_says_what_it_left():
    found = Search(Config(), machine({"Runtime.accumulation_steps": 1.1}), 60).run()
    assert len(found["trials"]) * 10 <= 60
    assert "No time was left for" in overlay(found)


def test_accumulates_when_the_run_as_configured_does_not_fit():
    found = Search(Config(), machine({}, accumulation=1, largest_batch=64), 1000).run()
    assert found["bindings"] == {"Runtime.accumulation_steps": 4}


def test_never_overwrites_a_users_file(shards, tmp_path):
    from trainer.benchmark.tuning import tune
    from trainer.monitor import Monitor

    (tmp_path / "mine.gin").write_text("Recipe.epochs = 3")
    with pytest.raises(UsageError, match="did not write it"):
        tune(runs.config(shards, None), str(tmp_path / "mine.gin"), 1, Monitor())


@pytest.mark.slow
def test_a_real_search_writes_an_overlay_that_loads(shards, tmp_path, processes):
    output = tmp_path / "tuned.gin"
    job = processes.command(
        "tune", "--json", "--minutes=1.5", "--output", output, *flags(runs.bindings(shards, None))
    )
    assert {trial["status"] for trial in job.result()["trials"]} == {"ok"}
    assert runs.bound(trainer.load_config([output])) == job.result()["bindings"]
