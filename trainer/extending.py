"""The classes that a user's callback or optimizer derives from. docs/python.md has examples."""

from __future__ import annotations

from typing import Any, ClassVar

from trainer.errors import UsageError, users_code

Tensor = Any
_TAKEN_IN_A_CHECKPOINT = {"model", "average", "guard", "step"}


class Callback:
    """Follows a run. The chief calls a user's callback between compiled loops of steps."""

    stop_reason: str | None = None

    def on_start(self, plan: dict[str, Any]) -> None:
        """Each launch calls this with what `--dry_run --json` prints, `step` and `settings`."""

    def on_steps(self, step: int, metrics: dict[str, float]) -> None:
        """This follows each loop of steps, which takes about two seconds."""

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        """This gets the new row of history.json."""

    def on_save(self, step: int) -> None:
        """This comes just before a checkpoint is written."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """This gets summary.json, whether the run completed, stopped or failed."""

    def request_stop(self, reason: str = "") -> None:
        """The run saves and ends as `stopped`. The same command continues it."""
        self.stop_reason = reason or f"{type(self).__name__} asked to stop"


class Optimizer:
    """The rule that updates one weight. A subclass names its `slots` and defines `update`."""

    slots: tuple[str, ...] = ()
    """A slot is a tensor of each weight's shape, which starts at zero and is checkpointed."""
    clip_norm: ClassVar[float | None] = None
    """What `Recipe.clip_norm = 'auto'` means."""

    def __init__(self, recipe: Any) -> None:
        self.recipe = recipe

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        rate: Tensor,
        decay: float,
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The new weight and slots. `decay` is this weight's, and `step` counts from 1."""
        raise NotImplementedError(f"{type(self).__name__} defines no update")


def create_user_optimizer(recipe: Any) -> Optimizer:
    hint = "It must be a subclass of trainer.Optimizer, and is called with the recipe."
    with users_code("Recipe.optimizer failed", hint):
        optimizer = recipe.optimizer(recipe)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"Recipe.optimizer gave a {type(optimizer).__name__}. {hint}")
    slots = optimizer.slots
    if isinstance(slots, str) or not all(
        str(slot).isidentifier() and slot not in _TAKEN_IN_A_CHECKPOINT for slot in slots
    ):
        raise UsageError(
            f"Recipe.optimizer has slots = {slots!r}. Give a tuple of plain names, other than "
            f"{', '.join(sorted(_TAKEN_IN_A_CHECKPOINT))}."
        )
    return optimizer
