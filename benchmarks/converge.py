"""Training runs on ten classes of Tiny ImageNet. Finished runs in OUTPUT are not repeated.

python -m benchmarks.converge STUDY TINY_IMAGENET OUTPUT
"""

import argparse
from pathlib import Path

import trainer
from benchmarks.interleave import FLOAT32, apart, peer, result_of, start
from trainer.runtime.cluster import loopback_cluster

RECIPE = "benchmarks/tiny_imagenet.gin"
PEERS = {
    "torchvision": (RECIPE, "torch_converge.py"),
    "timm": ("benchmarks/short_rsb_a3.gin", "timm_converge.py"),
}
SMALL = ["Model.builder = @benchmarks.networks.small", "Input.image_size = 32"]
# Without XLA, half precision is very slow on a CPU.
ARRANGEMENTS = {
    "float32": [],
    "float32, another seed": ["Recipe.seed = 1"],
    "mixed_float16": ["Runtime.precision = 'mixed_float16'", "Runtime.xla = True"],
    "mixed_bfloat16": ["Runtime.precision = 'mixed_bfloat16'", "Runtime.xla = True"],
    "two replicas": ["Runtime.num_devices = 2"],
    "two workers": [],
}
SHORTENED = [
    "Model.name = 'resnet18'",
    "Input.image_size = 32",
    "Recipe.epochs = 5",
    "Recipe.warmup_epochs = 1",
    "Recipe.batch_size = 100",
    "Run.eval_every_epochs = 5",
]
RECIPES = {
    "tpu_2018": [],
    "gpu_2018": [],
    "cosine": [],
    "lars": [],
    # Above 32 px the last stage would meet kernel weights that 32 px never trains.
    "fast": [
        "Input.start_image_size = 24",
        "Input.image_size = 28",
        "Input.eval_image_size = 32",
        "Input.resize_method = 'bilinear'",
    ],
}
# Each is scaled from 224 px to 32, and its epochs are then set to give all the same FLOPs.
EQUAL_FLOPS = {
    "cosine": ["Input.image_size = 32"],
    "fast": RECIPES["fast"],
    "mosaic_mild": [
        "Input.start_image_size = 16",
        "Input.image_size = 28",
        "Input.eval_image_size = 32",
    ],
}
_COSINE_EPOCHS = 4


def train(data: Path, run: Path, gin_file: str, bindings: list[str], workers: int = 1) -> None:
    flags = [f"--data_dir={data}", f"--model_dir={run}", f"--gin_file={gin_file}"]
    flags += [f"--gin_param={binding}" for binding in bindings]
    environments = loopback_cluster(workers) if workers > 1 else [{}]
    started = [
        start("-m", "trainer", "train", "--json", FLOAT32, *flags, **env) for env in environments
    ]
    summary, *_ = map(result_of, started)
    plain = summary["plain_top_1"]
    label = "" if plain is None else f" ({summary['evaluation']}; plain {plain:.1%})"
    print(f"{run.name}: top-1 {summary['top_1']:.1%}{label}", flush=True)


def against_peer(name: str, data: Path, output: Path, seeds: list[int]) -> None:
    recipe, script = PEERS[name]
    for seed in seeds:
        train(data, output / f"ours beside {name}, seed {seed}", recipe, [f"Recipe.seed = {seed}"])
        top_1 = peer(script, data, "--seed", seed)["top_1"]
        print(f"{name}, seed {seed}: top-1 {top_1:.1%}", flush=True)


def against_folders(data: Path, output: Path, seeds: list[int]) -> None:
    apart("-m", "trainer", "prepare", data, output / "pixels", "--decoded", "--json")
    for seed in seeds:
        bindings = [*SMALL, f"Recipe.seed = {seed}"]
        train(data, output / f"folders, seed {seed}", RECIPE, bindings)
        on_device = [*bindings, "Runtime.resize_on = 'device'"]
        train(output / "pixels", output / f"decoded, seed {seed}", RECIPE, on_device)


def against_plain_layers(data: Path, output: Path, seeds: list[int]) -> None:
    """At 32 px and for four epochs, since XLA is slow on a CPU."""
    for seed in seeds:
        for name, fused in (("plain", False), ("fused", True)):
            bindings = ["Input.image_size = 32", "Recipe.epochs = 4", f"Recipe.seed = {seed}"]
            bindings.append(f"Runtime.fused_layers = {fused}")
            train(data, output / f"{name}, seed {seed}", RECIPE, bindings)


def arrangements(data: Path, output: Path) -> None:
    for name, bindings in ARRANGEMENTS.items():
        train(data, output / name, RECIPE, SMALL + bindings, 2 if name == "two workers" else 1)
    runs = [output / name for name in ARRANGEMENTS]
    flags = ("--target=0.4", f"--output={output / 'report'}", "--json")
    print(apart("-m", "trainer", "report", *runs, *flags)["html"])


def at_equal_flops(data: Path, output: Path, seeds: list[int]) -> None:
    def flops(name: str, bindings: list[str]) -> float:
        config = trainer.load_config([f"{name}.gin"], [*bindings, f"Input.data_dir = '{data}'"])
        return trainer.train(config, dry_run=True)["training_flops"]

    common, lengths = [*SHORTENED, "Run.eval_every_epochs = 100"], {}
    for name, own in EQUAL_FLOPS.items():
        lengths[name] = flops(name, [*common, *own, "Recipe.epochs = 10"]) / 10
    for seed in seeds:
        for name, own in EQUAL_FLOPS.items():
            epochs = round(_COSINE_EPOCHS * lengths["cosine"] / lengths[name], 2)
            bindings = [*common, *own, f"Recipe.epochs = {epochs}", f"Recipe.seed = {seed}"]
            train(data, output / f"{name}, {epochs} epochs, seed {seed}", f"{name}.gin", bindings)


def recipes(data: Path, output: Path) -> None:
    shards = output / "shards"  # These carry the boxes that gpu_2018 crops around.
    apart("-m", "trainer", "prepare", data, shards, "--json")
    for name, bindings in RECIPES.items():
        train(shards, output / name, f"recipes/{name}.gin", SHORTENED + bindings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "study", choices=[*PEERS, "arrangements", "recipes", "decoded", "fused", "mosaic"]
    )
    parser.add_argument("tiny_imagenet", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0], help="for a peer, decoded, fused and mosaic"
    )
    arguments = parser.parse_args()
    paths = arguments.tiny_imagenet.resolve(), arguments.output.resolve()
    if arguments.study in PEERS:
        against_peer(arguments.study, *paths, arguments.seeds)
    elif arguments.study == "decoded":
        against_folders(*paths, arguments.seeds)
    elif arguments.study == "mosaic":
        at_equal_flops(*paths, arguments.seeds)
    elif arguments.study == "fused":
        against_plain_layers(*paths, arguments.seeds)
    else:
        {"arrangements": arrangements, "recipes": recipes}[arguments.study](*paths)
