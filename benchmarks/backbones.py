"""Fine-tuning on 20 pictures a class: ours, the nearest class mean on frozen features, and timm's.

python -m benchmarks.backbones {tuning,tiny,fashion} TINY_IMAGENET OUTPUT
"""

import argparse
import io
import resource
import statistics
from collections import defaultdict
from pathlib import Path
from random import Random

from PIL import Image

from benchmarks.interleave import FLOAT32, ROOT, apart, peer

PER_CLASS = 20
# The best of three settings on the tuning set, with our crops.
TIMM = "--rate 1e-3 --layer_decay 0.5 --smallest_crop 0.7"
Pictures = dict[str, list[bytes]]


def tiny_imagenet(tiny: Path, tuning: bool) -> tuple[Pictures, Pictures]:
    """The pictures to draw from and those to score. Tuning shares none with the report."""
    train = {
        folder.name: [file.read_bytes() for file in sorted(folder.glob("images/*"))]
        for folder in sorted((tiny / "train").iterdir())
    }
    if tuning:
        return {c: p[:100] for c, p in train.items()}, {c: p[100:150] for c, p in train.items()}
    scored = defaultdict(list)
    for line in (tiny / "val/val_annotations.txt").read_text().splitlines():
        file, name = line.split()[:2]
        scored[name].append((tiny / "val/images" / file).read_bytes())
    return {name: pictures[150:] for name, pictures in train.items()}, scored


def fashion_mnist() -> tuple[Pictures, Pictures]:
    import tensorflow as tf

    def read(shard: str, most: int) -> Pictures:
        found = defaultdict(list)
        for record in tf.data.TFRecordDataset(ROOT / "data/fashion_mnist" / shard).take(3000):
            features = tf.train.Example.FromString(record.numpy()).features.feature
            label = features["image/class/label"].int64_list.value[0]
            found[f"class_{label}"].append(features["image/encoded"].bytes_list.value[0])
        return {name: found[name][:most] for name in sorted(found)}

    return read("train-00000-of-00004", 200), read("validation-00000-of-00001", 50)


def write_set(pool: Pictures, scored: Pictures, seed: int, folder: Path) -> Path:
    """Each seed draws its own training pictures."""
    random = Random(seed)
    drawn = {name: random.sample(pictures, PER_CLASS) for name, pictures in pool.items()}
    for split, classes in (("train", drawn), ("val", scored)):
        for name, pictures in classes.items():
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number, content in enumerate(pictures):
                suffix = Image.open(io.BytesIO(content)).format.lower()
                (folder / split / name / f"{number}.{suffix}").write_bytes(content)
    return folder


def ours(data: Path, run: Path, given: argparse.Namespace, seed: int) -> dict:
    # Scoring after each epoch would cost more than the training.
    bindings = [f"Input.image_size={given.size}", f"Recipe.seed={seed}", "Run.eval_every_epochs=99"]
    flags = [f"--gin_param={binding}" for binding in bindings + given.gin_param]
    flags += [f"--weights={given.weights}", f"--data_dir={data}", f"--model_dir={run}"]
    return apart("-m", "trainer", "train", "--json", FLOAT32, *flags)


def cpu_minutes() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (used.ru_utime + used.ru_stime) / 60


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["tuning", "tiny", "fashion"])
    parser.add_argument("tiny_imagenet", type=Path)
    parser.add_argument("output", type=lambda name: Path(name).resolve())
    parser.add_argument("--weights", default="timm/vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sides = ["ours", "mean", "timm"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--gin_param", action="append", default=[], help="For our side")
    parser.add_argument("--timm", default=TIMM, help="The flags of peers/timm_finetune.py")
    given = parser.parse_args()
    pictures = (
        fashion_mnist()
        if given.set == "fashion"
        else tiny_imagenet(given.tiny_imagenet, given.set == "tuning")
    )
    scores = defaultdict(list)
    for seed in given.seeds:
        data = write_set(*pictures, seed, given.output / f"{given.set}-{seed}")
        for side in given.sides:
            before = cpu_minutes()
            if side == "ours":
                words = [data.name, given.weights.split("/")[-1], str(given.size), *given.gin_param]
                result = ours(data, given.output / "-".join(words).replace("/", "_"), given, seed)
            elif side == "mean":
                result = peer("timm_class_mean.py", data, given.weights, given.size)
            else:
                arguments = [data, given.weights, given.size, 5, seed, "adamw", "--batch=16"]
                result = peer("timm_finetune.py", *arguments, *given.timm.split())
            scores[side].append(result["top_1"])
            minutes = cpu_minutes() - before
            print(f"{side}, seed {seed}: {result['top_1']:.1%}, {minutes:.1f} CPU min", flush=True)
    for side, found in scores.items():
        print(f"{side}: mean top-1 {statistics.mean(found):.1%}")
