"""`estimate`: every machine, or every pair of recipe and machine, the cheapest first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.config import Config, Role, keys, loader, operative
from trainer.config.resolution import Brought, resolve
from trainer.datasets.discovery import discover
from trainer.datasets.prepare.local_copy import Form
from trainer.datasets.separation import separate
from trainer.datasets.source import SPLITS, Request
from trainer.errors import UsageError, abridge
from trainer.estimates import costing, host_model
from trainer.estimates.benchmarks import Benchmark
from trainer.estimates.launch import files_left_behind, launch_command
from trainer.estimates.overhead import Assumptions, Terms
from trainer.estimates.workload import Workload, assumed_data
from trainer.machines import Machine, check_price, machine_named, machine_table
from trainer.records.run import DataDescription
from trainer.runs.starting_point import for_timing
from trainer.storage.shipped import DATA_DIR, GIN_DIR, shipped_rows

FORMAT_VERSION = 1
# Each machine has its own price, unless the user has bound one.
_OWN_PRICES = {"Runtime.price_per_hour": None}


@dataclasses.dataclass(frozen=True)
class Options:
    machines: Sequence[str] = ()
    """The machines to estimate for. If there are none, the whole table is used."""
    target: float | None = None
    benchmarks: Sequence[str] = ()
    prices: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Dollars an hour, by machine. The key "" stands for the only machine."""
    machine_table: str | None = None
    spot: bool = False
    assumptions: Mapping[str, float] = dataclasses.field(default_factory=dict)
    arguments: Sequence[str] = ()
    """The flags that give `train` the same settings, for the launch command."""


def estimate(given: Config, options: Options) -> dict[str, Any]:
    if given.runtime.strategy == "multi_worker_mirrored":
        raise UsageError(
            "An estimate is for one machine. Leave out Runtime.strategy = 'multi_worker_mirrored', "
            "which hardware/multi_worker.gin sets."
        )
    terms = Terms(Assumptions.with_changes(options.assumptions), options.spot)
    recipes = list(_recipes_reaching(options.target, given)) if options.target else []
    config = for_timing(given, _OWN_PRICES)
    benchmarks = [Benchmark.read(path) for path in options.benchmarks]
    machines, data = _select_machines(config, options, benchmarks), _describe_data(config, options)
    rows = []
    for recipe, about in recipes or [(config, {})]:
        work = Workload(recipe, data)
        work.trained, work.teacher  # noqa: B018  # A wrong recipe is wrong on every machine.
        for machine in machines:
            try:
                row = costing.estimate_on(machine, work, terms, benchmarks) | about
                arguments = [*about.get("arguments", ()), *_train_flags(machine, options)]
                row["train_arguments"] = ["--machine", machine.machine, *arguments]
                row["launch"] = launch_command(machine, work, row, options.spot, arguments)
            except UsageError as error:
                row = costing.unknown(machine, str(error))
            rows.append(row | about)
    if not any(row["basis"] for row in rows):
        raise UsageError(rows[0]["detail"])
    order = ("weak", "dollars", "hours")
    rows.sort(key=lambda row: [math.inf if row[key] is None else row[key] for key in order])
    notes = [
        f"{one.path} was not used: it has no result for this network and precision, at a batch "
        "near this one, on all the devices of one of these machines."
        for one in benchmarks
        if not any(row["detail"].startswith(f"{one.path}: ") for row in rows)
    ]
    if options.target and config.input.data_dir:
        notes.append("--target is for full ImageNet, so Input.data_dir was not read.")
    local = files_left_behind(given, options.arguments)
    if local and any(row["launch"] for row in rows):
        notes.append(
            f"The rented machine will not have {abridge(local)}. Before you launch, copy that to "
            "a bucket, or into the clone but not below runs/, and name it by that path."
        )
    gigabytes = host_model.stored_bytes(Form(), data) / 1e9
    return {
        "format_version": FORMAT_VERSION,
        "estimate": True,
        "model": None if options.target else Workload(config, data).network,
        "epochs": None if options.target else config.recipe.epochs,
        "train_images": data.train_images,
        "validation_images": data.validation_images,
        "target": options.target,
        "spot": options.spot,
        "assumptions": terms.assumptions.model_dump(),
        "bucket_dollars_per_month": gigabytes * terms.assumptions.bucket_dollars_per_gb_month,
        "machines": rows,
        "notes": notes,
    }


def _train_flags(machine: Machine, options: Options) -> list[str]:
    """The flags that make `train` bill at the row's price."""
    if machine.date or machine.price_per_hour is None:  # Only the shipped prices have a date.
        return [*options.arguments, *["--spot"] * options.spot]
    return [*options.arguments, f"--gin_param=Runtime.price_per_hour={machine.price_per_hour:g}"]


def _describe_data(config: Config, options: Options) -> DataDescription:
    """Counts the named data, unless its size is bound. A target always assumes ImageNet."""
    is_bound = config.input.train_images and config.input.validation_images
    if options.target or is_bound or not config.input.data_dir:
        return assumed_data(config)
    try:
        request = Request(config.input)
        images = discover(config.input.data_dir, config.input).index(request)
        if config.input.holdout_fraction and not images.problems:
            separate(images, request)
        images.require(*SPLITS)
    except UsageError as error:
        raise UsageError(
            f"{error} To estimate without the data, bind Input.train_images and "
            "Input.validation_images."
        ) from None
    counts = {f"Input.{split}_images": images.splits[split].images for split in SPLITS}
    counts["Input.num_classes"] = len(images.outputs)
    return assumed_data(config.updated({k: config.settings()[k] or n for k, n in counts.items()}))


def _select_machines(
    config: Config, options: Options, benchmarks: Sequence[Benchmark]
) -> list[Machine]:
    table = machine_table(options.machine_table)
    table = {
        name: machine.on_spot() if options.spot else machine for name, machine in table.items()
    }
    # Hardware that the table lacks goes by the name of its benchmark file.
    for benchmark in benchmarks:
        own, name = benchmark.machine, benchmark.machine.machine
        if not (same := [key for key, machine in table.items() if benchmark.ran_on(machine)]):
            name = benchmark.path if name.lower() in table else name
            table[name.lower()] = own.model_copy(update={"machine": name})
        for key in same:
            # Only the shipped prices have a date; the user's own table wins over the file.
            if table[key].date and own.price_per_hour is not None:
                table[key] = table[key].priced(own.price_per_hour, benchmark.path)
    every = [name for name, machine in table.items() if machine.accelerator]
    names = [machine_named(name, table).machine.lower() for name in options.machines] or every
    names = list(dict.fromkeys(names))

    prices = {name: (price, "given with --price") for name, price in options.prices.items()}
    if (price := config.runtime.price_per_hour) is not None:
        prices = {"": (price, "Runtime.price_per_hour"), **prices}
    for name, (price, source) in prices.items():
        check_price(price, f"The price{f' of {name}' if name else ''} ({source})")
        if not name and len(names) > 1:
            raise UsageError(
                f"The price {price:g} ({source}) cannot be that of {len(names)} machines. Name one "
                "with --machine, or write --price MACHINE=PRICE."
            )
        machine = machine_named(name or names[0], table)
        table[machine.machine.lower()] = machine.priced(price, source)
    return [table[name] for name in names]


def _recipes_reaching(target: float, given: Config) -> Iterator[tuple[Config, dict[str, Any]]]:
    """Yields the shipped recipes whose published top-1 is at least the target."""
    recipe_keys = {*operative.result_settings({}), *keys(Role.DATA), "Recipe.teacher"}
    recipe_keys.discard("Input.staged_form")
    if changed := sorted(given.bound & recipe_keys):
        raise UsageError(
            f"--target ranks the shipped recipes as they were published, on ImageNet, so it cannot "
            f"take {abridge(changed)}. Leave out those settings, or --target."
        )
    published = shipped_rows(DATA_DIR / "published/recipes.csv")
    best = max(published, key=lambda row: float(row["top_1"]))
    if round(target * 100, 9) > float(best["top_1"]):
        raise UsageError(
            f"No shipped recipe has a published top-1 of {target * 100:g}%. Lower --target: the "
            f"highest is {best['recipe']}'s {best['top_1']}%."
        )
    for row in published:
        if float(row["top_1"]) >= round(target * 100, 9):
            file = f"recipes/{row['recipe']}.gin"
            length = [f"Recipe.epochs={row['epochs']}"] if "epochs" in row else []
            layers = [*loader.read([GIN_DIR / file], length), *given.given]
            recipe = resolve(layers, Brought("time", machine=_OWN_PRICES))
            about = {
                "recipe": row["recipe"],
                "epochs": recipe.recipe.epochs,
                "published_top_1": round(float(row["top_1"]) / 100, 9),
                "published_by": row["published_by"],
                "arguments": ["--gin_file", file, *(["--gin_param", *length] if length else [])],
            }
            yield recipe, about
