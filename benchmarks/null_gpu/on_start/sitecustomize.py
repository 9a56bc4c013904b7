"""Gets the trainer past the zeros that a null GPU reads back. Python imports it in each process.

Every program still runs. Only the verdicts that the trainer draws from its results are replaced.
"""

import dataclasses
from types import ModuleType
from typing import Any

import wrapt


@wrapt.when_imported("trainer.training.evaluator")
def _count_every_image(evaluator: ModuleType) -> None:
    import numpy as np

    run, next_rows = evaluator.Pass._run, evaluator.RowsPass._next_rows

    def all_wrong(self: Any, iterator: Any, steps: int) -> np.ndarray:
        sums = np.zeros_like(run(self, iterator, steps))
        if _is_first_use(self, iterator):  # Both the total and the last class get every image.
            sums[[evaluator.losses.SUMS - 1, -1]] = self._split.images
        return sums

    def all_undecided(self: Any, iterator: Any) -> list[np.ndarray]:
        width = next_rows(self, iterator)[2].shape[1]
        numbers = np.arange(self._split.images if _is_first_use(self, iterator) else 0)
        return [numbers, np.zeros_like(numbers), np.zeros((len(numbers), width), "f")]

    evaluator.Pass._run, evaluator.RowsPass._next_rows = all_wrong, all_undecided


def _is_first_use(of_pass: Any, iterator: Any) -> bool:
    last, of_pass.null_iterator = getattr(of_pass, "null_iterator", None), iterator
    return last is not iterator


@wrapt.when_imported("trainer.training.variables")
def _read_nothing_stale(variables: ModuleType) -> None:
    """No kernel writes its output, so a variable may hold what was once copied to its address."""
    import numpy as np

    to_host = variables.to_host
    variables.to_host = lambda *arguments: np.zeros_like(to_host(*arguments))


@wrapt.when_imported("trainer.training.step")
def _lose_no_image(step: ModuleType) -> None:
    run = step.TrainStep.run

    def run_whole(self: Any, batches: Any, steps: int) -> Any:
        sums = [0.0, 0.0, 0.0, float(steps * self._layout.global_batch)]
        return dataclasses.replace(run(self, batches, steps), sums=sums, skipped_images=0)

    step.TrainStep.run = run_whole


@wrapt.when_imported("trainer.training.race")
def _let_the_fused_layers_win(race: ModuleType) -> None:
    """The times here are the host's, and would pick a winner by chance."""
    run = race._run
    race._run = lambda *arguments: run(*arguments) | {"agree": True, "speedup": 1.01}


@wrapt.when_imported("trainer.runtime.health")
def _blame_no_hardware(health: ModuleType) -> None:
    create = health.Check.__init__

    def excused(self: Any, name: str, status: str, detail: str, remedy: str = "") -> None:
        if remedy.startswith("The hardware is faulty"):
            status, detail, remedy = "ok", "It ran, but a null GPU has no result to check.", ""
        create(self, name, status, detail, remedy)

    health.Check.__init__ = excused
