"""Opens the run folders and benchmark files that a report is made from."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from trainer import storage
from trainer.config import Config, operative
from trainer.datasets.labels.classes import IMAGENET_IMAGES
from trainer.errors import UsageError, suggest
from trainer.machines import check_price, machine_table
from trainer.monitor import counted
from trainer.records.benchmark import BenchmarkFile
from trainer.records.run import Epoch, History, RunDescription, RunFolder, Scores, Summary


@dataclasses.dataclass(frozen=True)
class Price:
    """Dollars an hour for all the machines of a job."""

    on_demand: float
    reserved: float | None
    source: str


def parse_price(text: str, own_table: str | None = None) -> Price:
    """Parses a machine's name, ON_DEMAND or ON_DEMAND/RESERVED. A price is never guessed."""
    table = machine_table(own_table)
    machine = table.get(text.lower())
    if machine and machine.price_per_hour is not None:
        return Price(machine.price_per_hour, machine.reserved_price_per_hour, machine.price_source)
    try:
        amounts = [float(part.strip().removeprefix("$")) for part in text.split("/", 1)]
    except ValueError:
        amounts = []
    if not amounts or not all(amount > 0 for amount in amounts):
        raise UsageError(
            f"{text!r} is not a price. Give dollars an hour (12.24, or 12.24/8.4 with the "
            f"reserved price), or one of "
            f"{', '.join(name for name in table if table[name].price_per_hour is not None)}."
        )
    for amount in amounts:
        check_price(amount, "--price")
    return Price(amounts[0], amounts[1] if len(amounts) > 1 else None, "given with --price")


def _describe_machine(hardware: dict[str, Any]) -> str:
    devices = hardware.get("devices") or {}
    if not devices:
        return "unknown hardware"
    one = f"{counted(hardware.get('cpu_cores') or 0, 'core')} of {hardware.get('cpu')}"
    if devices.get("kind") != "cpu":
        one = f"{devices.get('count')} × {devices.get('name')}, {one}"
    return one


@dataclasses.dataclass
class Run:
    name: str
    description: RunDescription
    epochs: list[Epoch]
    summary: Summary
    price: Price | None
    repriced: bool
    """Whether --price replaces the prices that the run was billed at."""

    @property
    def is_imagenet(self) -> bool:
        """Whether the data has ImageNet's size. Names cannot tell, as shards may have none."""
        data = self.description.data
        return (
            not self.multi_label
            and len(data.classes) == 1000
            and data.train_images > 0.9 * IMAGENET_IMAGES["train"]
        )

    @property
    def multi_label(self) -> bool:
        return bool(self.description.settings.get("Input.multi_label"))

    @property
    def last_scores(self) -> Scores | None:
        return next((epoch.validation for epoch in self.epochs[::-1] if epoch.validation), None)

    @property
    def has_top_5(self) -> bool:
        return len(self.description.data.classes) > 5

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, with defaults for those that were added after it began."""
        settings = operative.to_json(Config()) | self.description.settings
        return settings | ({"Model.name": None} if settings["Model.builder"] else {})

    @property
    def plan(self) -> dict[str, Any]:
        return self.description.launches[-1].plan if self.description.launches else {}

    @property
    def machine(self) -> str:
        launches = self.description.launches
        return _describe_machine(launches[-1].hardware if launches else {})


@dataclasses.dataclass
class Sweep:
    name: str
    file: BenchmarkFile
    price: Price | None

    @property
    def machine(self) -> str:
        return _describe_machine(self.file.hardware)


def load(
    paths: Sequence[str], prices: Sequence[str], own_table: str | None = None
) -> tuple[list[Run], list[Sweep]]:
    """Reads the runs and benchmarks. A price is for all of them, or for one as NAME=PRICE."""
    paths = list(dict.fromkeys(map(storage.absolute, paths)))
    names = _short_names(paths)
    given: dict[str, Price] = {}
    for text in prices:
        name, _, amount = text.rpartition("=")
        if name and storage.absolute(name) in paths:
            name = names[paths.index(storage.absolute(name))]
        if name and name not in names:
            raise UsageError(f"--price {text} names none of the inputs.{suggest(name, names)}")
        given[name] = parse_price(amount, own_table)

    runs, sweeps = [], []
    for path, name in zip(paths, names, strict=True):
        price, store = given.get(name) or given.get(""), storage.store_for(path)
        if store.is_dir(path):
            folder = RunFolder(path)
            try:
                description = RunDescription.read(folder.description)
                epochs, summary = History.read(folder.history).epochs, Summary.read(folder.summary)
            except FileNotFoundError as error:
                raise UsageError(
                    f"{path} is not a run folder: there is no {error.filename}. "
                    "Pass the --model_dir of `train`."
                ) from None
            used = price or _stored_price(summary.price_per_hour, folder.summary)
            runs.append(Run(name, description, epochs, summary, used, price is not None))
        elif store.exists(path):
            file = BenchmarkFile.read(path)
            sweeps.append(Sweep(name, file, price or _stored_price(file.price_per_hour, path)))
        else:
            raise UsageError(f"There is no {path}. Pass run folders and benchmark files.")
    return runs, sweeps


def _stored_price(amount: float | None, path: str) -> Price | None:
    check_price(amount or 0, f"The price_per_hour in {path}")
    return None if amount is None else Price(amount, None, "Runtime.price_per_hour")


def _short_names(paths: list[str]) -> list[str]:
    """Names each path by as few of its last parts as tell all the paths apart."""
    parts = [os.fsencode(path).decode(errors="replace").split("/") for path in paths]
    for length in range(1, max(map(len, parts), default=1) + 1):
        names = ["/".join(part[-length:]).removesuffix(".json") for part in parts]
        if len(set(names)) == len(names):
            return names
    return paths
