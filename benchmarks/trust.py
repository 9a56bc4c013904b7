"""How well probes find swapped labels, and pictures of the other sets.

python -m benchmarks.trust SET SET ... [--weights WEIGHTS] [--seeds 10]
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import trainer

SWAPPED, READ = 0.03, 0.15
"""The share of labels that is made wrong, and the share of the list that a person looks at."""


def scored_folder(data: Path) -> Path:
    return next(data / name for name in ("val", "test") if (data / name).is_dir())


def probe(labels: dict[Path, str], validation: list[Path], weights: str, folder: Path) -> Path:
    folder.mkdir()
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "label", "split"])
        table.writerows([path, label, "train"] for path, label in labels.items())
        table.writerows([path, path.parent.name, "val"] for path in validation)
    bindings = {
        "Input.data_dir": str(folder / "labels.csv"),
        "Run.model_dir": str(folder / "run"),
        "Run.log_images": False,
        "Model.weights": weights,
    }
    trainer.train(trainer.load_config(["probe.gin"], bindings))
    return folder / "run"


def swapped(labels: dict[Path, str], seed: int) -> dict[Path, str]:
    chance, classes = random.Random(seed), set(labels.values())
    chosen = chance.sample(sorted(labels), round(SWAPPED * len(labels)))
    return {path: chance.choice(sorted(classes - {labels[path]})) for path in chosen}


def first_suspects(run: Path) -> set[Path]:
    with (run / "suspect_labels.csv").open(newline="", encoding="utf-8-sig") as file:
        files = [Path(row["file"]) for row in csv.DictReader(file)]
    return set(files[: round(READ * len(files))])


def measure(data: Path, sets: list[Path], weights: str, seeds: int, scratch: Path) -> None:
    labels = {path: path.parent.name for path in sorted(data.glob("train/*/*"))}
    # A probe learns nothing from its validation pictures, so one of each class will do.
    validation = [min(folder.iterdir()) for folder in sorted(scored_folder(data).iterdir())]
    classifier = trainer.Classifier(probe(labels, validation, weights, scratch / "clean"))
    for other in sets:
        marks = [one["unfamiliar"] for one in classifier.predict(scored_folder(other))]
        print(f"{data.name}: {sum(marks)} of {other.name}'s {len(marks)} are unfamiliar")
    found = planted = 0
    for seed in range(seeds):
        wrong = swapped(labels, seed)
        run = probe(labels | wrong, validation, weights, scratch / str(seed))
        found += len(first_suspects(run) & set(wrong))
        planted += len(wrong)
    print(f"{data.name}: {found} of {planted} swapped labels are in the first {READ:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--weights", default="timm/vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    for one in given.sets:
        with tempfile.TemporaryDirectory() as work:
            measure(one, given.sets, given.weights, given.seeds, Path(work))
