"""Takes turns between the sides, since a machine's speed drifts more than they differ."""

import statistics
from collections.abc import Callable

Measure = Callable[[], dict[str, float]]


def compare(sides: dict[str, Measure], rounds: int) -> None:
    """Prints each side's medians, and its median ratio to the first side with the range."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            results[name].append(measure())
    reference = next(iter(results.values()))
    for name, measured in results.items():
        cells = []
        for key in measured[0]:
            values = [result[key] for result in measured]
            ratios = [value / other[key] for value, other in zip(values, reference, strict=True)]
            cells.append(
                f"{statistics.median(values):,.2f} {key}, {statistics.median(ratios):.2f}× "
                f"({min(ratios):.2f}–{max(ratios):.2f})"
            )
        print(f"{name:<34} {' | '.join(cells)}", flush=True)
