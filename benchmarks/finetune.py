"""finetune.gin beside timm's fine-tuning of the same weights, on ten classes of Tiny ImageNet.

python -m benchmarks.finetune {whole,imbalanced,edges} TINY_IMAGENET OUTPUT
"""

import argparse
import csv
import shutil
from pathlib import Path
from random import Random

from PIL import Image

from benchmarks.interleave import FLOAT32, apart, peer

WEIGHTS = "timm/resnet18.a1_in1k"
SIZE = 64  # The photographs' own.
# The training images of each class, and the epochs.
PARTS = {"whole": ([500] * 10, 3), "imbalanced": ([200, 80, 30, 10], 10), "edges": ([100] * 2, 5)}
CENTRE_CROP = [
    "Input.eval_transform = 'resize_first'",
    "Input.crop_area = (0.35, 1.0)",
    "Input.antialias = False",
]
OUR_SIDES = {
    "ours": [],
    "centre": CENTRE_CROP,
    "batch": ["Model.batch_norm_statistics = 'batch'"],
    "frozen": ["Model.batch_norm_statistics = 'frozen'"],
}


def class_folders(tiny: Path, output: Path, counts: list[int]) -> Path:
    rows = [line.split() for line in (tiny / "val/val_annotations.txt").read_text().splitlines()]
    for source, count in zip(sorted((tiny / "train").iterdir()), counts, strict=False):
        held = [tiny / "val/images" / row[0] for row in rows if row[1] == source.name]
        for split, files in (("train", sorted(source.glob("images/*"))[:count]), ("val", held)):
            (output / split / source.name).mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copy2(file, output / split / source.name)
    return output


def moved_to_an_edge(data: Path, tiny: Path) -> None:
    """Each photograph goes to the left or right edge of a 16:9 one of another class."""
    backgrounds, random = sorted(max((tiny / "train").iterdir()).glob("images/*")), Random(0)
    for path in sorted(data.glob("*/*/*")):
        wide = Image.open(random.choice(backgrounds)).convert("RGB").resize((320, 180))
        wide.paste(Image.open(path), (random.choice([0, 320 - SIZE]), random.randrange(180 - SIZE)))
        wide.save(path, "JPEG", quality=95)


def ours(data: Path, run: Path, bindings: list[str]) -> dict:
    flags = [f"--gin_param={binding}" for binding in bindings]
    flags += [f"--weights={WEIGHTS}", f"--data_dir={data}"]
    summary = apart("-m", "trainer", "train", "--json", FLOAT32, f"--model_dir={run}", *flags)
    table = run / "classes.csv"
    apart("-m", "trainer", "evaluate", "--json", f"--model_dir={run}", f"--per_class={table}")
    with table.open() as file:
        return summary | {"by_class": [float(row["top_1"]) for row in csv.DictReader(file)]}


def show(name: str, result: dict) -> None:
    by_class = " ".join(f"{score:.0%}" for score in result["by_class"])
    print(f"{name}: top-1 {result['top_1']:.1%}; by class {by_class}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("tiny_imagenet", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=[*OUR_SIDES, "sgd", "adamw"],
        default=["ours", "sgd", "adamw"],
        help="`centre` is ours with the weights' own centre crop, `batch` and `frozen` are ours "
        "with those batch-norm statistics, and the last two are timm's",
    )
    parser.add_argument("--micro_batch", type=int, default=32, help="Of our sides")
    given = parser.parse_args()
    (counts, epochs), output = PARTS[given.part], given.output.resolve()
    data = class_folders(given.tiny_imagenet, output / given.part, counts)
    if given.part == "edges":
        moved_to_an_edge(data, given.tiny_imagenet)
    for seed in given.seeds:
        for side in given.sides:
            if side in OUR_SIDES:
                bindings = [
                    f"Input.image_size = {2 * SIZE if given.part == 'edges' else SIZE}",
                    f"Recipe.epochs = {epochs}",
                    f"Recipe.seed = {seed}",
                    f"Runtime.accumulation_steps = {32 // given.micro_batch}",
                    *OUR_SIDES[side],
                ]
                name = f"{side}, micro-batch {given.micro_batch}, seed {seed}"
                show(name, ours(data, output / f"{given.part}, {name}", bindings))
            else:
                result = peer("timm_finetune.py", data, WEIGHTS, SIZE, epochs, seed, side)
                show(f"timm with {side}, seed {seed}", result)
