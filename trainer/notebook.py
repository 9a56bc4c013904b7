"""In a notebook, progress is one bar, and a result shows as a table with its figures."""

from __future__ import annotations

import base64
import contextlib
import contextvars
import html
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from trainer import storage
from trainer.errors import printable
from trainer.monitor import MONITOR, Monitor, Update, format_score
from trainer.runtime import process

_SECONDS_BETWEEN_UPDATES = 0.25
_MOST_ROWS, _MOST_FIGURES = 12, 4
_SCORES = ("top_1", "mean_class_top_1", "mean_average_precision", "mean_f1")
_FACTS = (
    *("status", "form", "eval_images", "suspect_labels", "epoch", "billed_seconds", "dollars"),
    *("stop_reason", "problems", "warnings", "notes"),
)


class Result(dict[str, Any]):
    """What the command prints with `--json`."""

    figures: Iterable[str | None] = ()

    def showing(self, paths: Iterable[str | None]) -> Result:
        self.figures = list(paths)
        return self

    def _repr_html_(self) -> str:
        rows = list(_listed(self))
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [["…", f"{len(rows) - _MOST_ROWS:,} more"]]
        cells = (
            "".join(f'<td style="text-align:left">{_text(c)}</td>' for c in row)
            for row in (*rows, *_facts(self))
        )
        pictures = [path for path in self.figures if path and path.lower().endswith(".png")]
        table = "".join(f"<tr>{row}</tr>" for row in cells)
        return f"<table>{table}</table>" + "".join(map(_inline, pictures[:_MOST_FIGURES]))


def _listed(result: dict[str, Any]) -> Iterator[list[Any]]:
    for one in result.get("predictions", ()):
        guesses = (f"{guess['name']} {guess['probability']:.0%}" for guess in one.get("top", ()))
        yield [one["file"], ", ".join(guesses), "unfamiliar" if one.get("unfamiliar") else ""]
    for one in result.get("machines", ()):
        figures = (f"about {one[unit]:,.1f} {unit}" for unit in ("hours", "dollars") if one[unit])
        yield [one["machine"], *figures, one["detail"]]
    for name, split in result.get("splits", {}).items():
        yield [name, f"{split['images']:,} images"]


def _facts(result: dict[str, Any]) -> Iterator[list[Any]]:
    for title, scores in (
        ("", result),
        ("cross_validation ", result.get("cross_validation") or {}),
    ):
        for key in (key for key in _SCORES if scores.get(key) is not None):
            yield [title + key, format_score(scores[key], scores.get(f"{key}_interval"))]
    has_own_rows = result.keys() & {"predictions", "machines", "splits", "top_1"}
    for key in _FACTS if has_own_rows else result:
        if isinstance(value := result.get(key), list):
            yield from ([key, one] for one in value if isinstance(one, str))
        elif value and not isinstance(value, dict):
            yield [key, f"{value:,.4g}" if isinstance(value, float) else value]


def _text(value: object) -> str:
    # Between dollar signs, a notebook would typeset a file's name as mathematics.
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")


def _inline(path: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        content = base64.b64encode(storage.read_bytes(storage.absolute(path))).decode()
        return f'<img style="max-width:100%" src="data:image/png;base64,{content}">'
    return ""


class _Bar(Monitor):
    def __init__(self) -> None:
        self._output: Any = None
        self._shown_at = 0.0

    @contextlib.contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Update]:
        def update(now_done: float, note: str, time_left: str | None = None) -> None:
            if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
                words = _text(" | ".join(filter(None, [name, note, time_left])))
                self.show(f'<progress value="{now_done}" max="{total}"></progress> {words}')

        update(done, "")
        yield update

    def show(self, markup: str) -> None:
        from IPython.display import HTML, display

        self._shown_at = time.monotonic()
        if self._output:
            self._output.update(HTML(markup))
        elif markup:
            self._output = display(HTML(markup), display_id=True)


@contextlib.contextmanager
def progress_shown() -> Iterator[None]:
    """Outside a notebook, and within a command that has its own display, it does nothing."""
    if not process.in_notebook() or MONITOR in contextvars.copy_context():
        yield
        return
    log, handler, bar = logging.getLogger("trainer"), logging.StreamHandler(sys.stdout), _Bar()
    level, propagates, shown = log.level, log.propagate, MONITOR.set(bar)
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        bar.show("")
        MONITOR.reset(shown)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
