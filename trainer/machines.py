"""Machines to rent: the shipped table, and the rows that a user adds. docs/estimate.md has it."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic

from trainer import storage
from trainer.config import Config
from trainer.datasets.labels.table import read_rows
from trainer.errors import UsageError, abridge, suggest
from trainer.records.run import RunDescription, RunFolder
from trainer.runtime.choices import Hardware
from trainer.runtime.cluster import read_cluster
from trainer.storage.shipped import DATA_DIR, shipped_rows

log = logging.getLogger(__name__)

GIB = 2**30
_MAX_TABLE_BYTES, _LEAST, _MOST = 2**20, 1e-4, 1e6
_ACCELERATOR_COLUMNS = {"accelerator", "device_gib", "capability", "teraflops", "gb_per_second"}
_PRICE_COLUMNS = ("price_per_hour", "spot_price_per_hour", "reserved_price_per_hour", "date")
_Count = Annotated[int, pydantic.Field(ge=1, le=4096)]
_Positive = Annotated[float, pydantic.Field(ge=_LEAST, le=_MOST)]


def check_price(price: object, whose: str) -> None:
    if type(price) is bool or not (
        isinstance(price, int | float) and (price == 0 or _LEAST <= price <= _MOST)
    ):
        raise UsageError(
            f"{whose} is {price!r}, which is not a price. Give dollars an hour, from {_LEAST} to "
            f"{_MOST:,.0f}."
        )


class Machine(pydantic.BaseModel):
    """A row of the table. One with no accelerator is only a price."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    machine: str
    cloud: Annotated[str, pydantic.Field(pattern=r"^(aws|gcp)(/[\w-]+){0,2}$")] | None = None
    """Where it is rented and priced, as SkyPilot's `--infra` names it."""
    accelerator: str | None = None
    devices: _Count | None = None
    device_gib: _Positive | None = None
    capability: Annotated[float, pydantic.Field(ge=1, lt=100)] | None = None
    teraflops: _Positive | None = None
    """One device's dense half-precision teraflops."""
    gb_per_second: _Positive | None = None
    vcpus: _Count | None = None
    host_gib: _Positive | None = None
    local_disk_gb: _Positive | None = None
    """The size of one NVMe disk that comes with the machine."""
    price_per_hour: float | None = None
    spot_price_per_hour: _Positive | None = None
    reserved_price_per_hour: _Positive | None = None
    date: str | None = None
    source: str | None = None
    note: str | None = None
    obstacle: str | None = None
    """Why an ordinary account cannot rent it."""

    @property
    def kind(self) -> Literal["cpu", "gpu", "tpu"]:
        if (self.accelerator or "").upper().startswith("TPU"):
            return "tpu"
        return "gpu" if self.capability else "cpu"

    @property
    def hardware(self) -> Hardware:
        if not (self.accelerator and self.devices and self.device_gib):
            raise UsageError(
                f"The table has only a price for {self.machine}. To plan for it, give its "
                "accelerator and devices in a --machine_table."
            )
        return Hardware(
            self.kind,
            f"{self.accelerator} core" if self.kind == "tpu" else self.accelerator,
            self.devices,
            round(self.device_gib * GIB),
            divmod(round(self.capability * 10), 10) if self.capability else None,
        )

    @property
    def description(self) -> str:
        return f"{self.devices} × {self.accelerator}" if self.accelerator else "unknown devices"

    @property
    def price_source(self) -> str:
        return f"{self.machine}{f' in {self.date}' if self.date else ''} ({self.source})"

    def has(self, device_name: str) -> bool:
        """Whether its accelerator matches a driver's name, such as Tesla V100-SXM2-16GB."""
        name = re.escape(self.accelerator or "")
        return bool(name and re.search(rf"(?<!\w){name}(?!\w)", device_name, re.IGNORECASE))

    def priced(self, price_per_hour: float, source: str) -> Machine:
        own = {"price_per_hour": price_per_hour, "source": source}
        return self.model_copy(update=dict.fromkeys(_PRICE_COLUMNS) | own)

    def on_spot(self) -> Machine:
        """Returns it at its spot price, or without a price if it has none."""
        spot = {"price_per_hour": self.spot_price_per_hour, "source": f"spot; {self.source}"}
        return self.model_copy(update=spot)

    def brings(self, machines: int) -> dict[str, float | None]:
        """The price of so many of these, which holds unless the user has bound another."""
        price = self.price_per_hour
        return {} if price is None else {"Runtime.price_per_hour": price * machines}

    def check_is(self, found: Hardware, config: Config, workers_here: int = 1) -> None:
        """Refuses to bill at this machine's price on another."""
        is_unnamed = found.name in ("GPU", "TPU core") and found.kind == self.kind
        counts = found.count, found.count * workers_here
        matches = (is_unnamed or self.has(found.name)) and self.devices in counts
        # Training on the CPU hides the accelerators, so nothing speaks against the user's word.
        if matches or not self.accelerator or config.runtime.device == "cpu":
            return
        differ = f"{self.machine} has {self.description}, and this has {found.count} × {found.name}"
        if found.kind != self.kind:
            raise UsageError(f"{differ}. Add --dry_run to plan for it, or leave out --machine.")
        price = self.price_per_hour
        if price is None or config.runtime.price_per_hour != price * read_cluster().machines:
            return
        if not _run_began_on(found, config):
            raise UsageError(
                f"{differ}, so the run would be billed at another machine's price. Name this "
                "machine with --machine, or leave that out and bind Runtime.price_per_hour."
            )
        log.warning("%s. The run goes on at its price; Runtime.price_per_hour sets yours.", differ)


def _run_began_on(found: Hardware, config: Config) -> bool:
    """Whether the run already has this hardware and price, which earlier releases allowed."""
    folder = config.run.model_dir
    run = RunDescription.read_if_present(RunFolder(folder).description) if folder else None
    if not (run and run.launches):
        return False
    devices = run.launches[-1].hardware.get("devices", {})
    before = devices.get("name"), devices.get("count"), run.settings.get("Runtime.price_per_hour")
    return before == (found.name, found.count, config.runtime.price_per_hour)


def machine_table(own: str | None = None) -> dict[str, Machine]:
    """Returns the machines by lower-case name. `own` is a file of rows to add or to change."""
    table = {row["machine"]: Machine(**row) for row in shipped_rows(DATA_DIR / "machines.csv")}
    for cells in _read_table(own) if own else ():
        try:
            machine = table[cells["machine"].lower()] = _machine_from_row(cells, table, own or "")
        except pydantic.ValidationError as error:
            column, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"].lower()
            unreadable = error.errors()[0]["type"].endswith("_parsing")
            raise UsageError(
                f"{own}: {cells['machine']} has {column} = {cells[str(column)]!r} ({reason}). "
                + ("Write a plain number, such as 1152 or 2.10." if unreadable else "Correct it.")
            ) from None
        check_price(machine.price_per_hour or 0, f"{own}: the price_per_hour of {machine.machine}")
    return table


def machine_named(name: str, table: Mapping[str, Machine]) -> Machine:
    if name.lower() not in table:
        raise UsageError(
            f"There is no machine {name!r}.{suggest(name, table)} The table has "
            f"{abridge(table, 30)}; --machine_table adds others."
        )
    return table[name.lower()]


def chosen_machine(name: str | None, own_table: str | None, spot: bool = False) -> Machine | None:
    if name is None and (own_table or spot):
        flag = "--machine_table" if own_table else "--spot"
        raise UsageError(f"{flag} has no effect by itself. Name its row with --machine.")
    if name is None:
        return None
    machine = machine_named(name, machine_table(own_table))
    if spot and machine.spot_price_per_hour is None:
        raise UsageError(
            f"The table has no spot price for {machine.machine}. Leave out --spot, and bind "
            "Runtime.price_per_hour to what you pay."
        )
    return machine.on_spot() if spot else machine


def _read_table(path: str) -> list[dict[str, str]]:
    store = storage.store_for(path)
    if not store.exists(path) or store.is_dir(path):
        raise UsageError(f"There is no file {path}. Give --machine_table a CSV file.")
    if store.stat(path).size > _MAX_TABLE_BYTES:
        raise UsageError(f"{path} has more than 1 MiB. Keep only the machines that you may rent.")
    header, *rows = read_rows(path) or [[]]
    columns, known = [title.lower() for title in header], ["like", *Machine.model_fields]
    for title in filter(None, columns):
        if title not in known or columns.count(title) > 1:
            raise UsageError(
                f"{path} has {'the column twice:' if title in known else 'an unknown column'} "
                f"{title!r}.{suggest(title, set(known) - {title})} Its first line may name "
                f"{', '.join(known)}."
            )
    found: dict[str, dict[str, str]] = {}
    for row in rows:
        titles = columns + [""] * len(row)
        cells = {title: cell for title, cell in zip(titles, row, strict=False) if cell}
        name = cells.get("machine", "").lower()
        if "" in cells or not name or name in found:
            raise UsageError(
                f"{path}: the row {abridge(row)} has a cell with no column, no machine, or the "
                "name of an earlier row. Give each machine one row, and quote a cell with a comma."
            )
        found[name] = {k: v.removeprefix("$") if "price" in k else v for k, v in cells.items()}
    if not found:
        raise UsageError(f"{path} lists no machine. Write a line of titles, and then a row each.")
    return list(found.values())


def _machine_from_row(cells: dict[str, str], table: Mapping[str, Machine], path: str) -> Machine:
    """Builds a machine, filling blank cells from the one of that name or the one it is `like`."""
    given = {column: cell for column, cell in cells.items() if column != "like"}
    name, accelerator = cells["machine"], given.pop("accelerator", None)
    like = table.get(cells.get("like", name).lower())
    if "like" in cells and not like:
        raise UsageError(
            f"{path}: {name} is like {cells['like']!r}, which is no machine."
            f"{suggest(cells['like'], table)} Name a shipped one, or one of an earlier row."
        )
    base = like.model_dump() if like else {}
    if accelerator:
        same = (m for m in table.values() if (m.accelerator or "").lower() == accelerator.lower())
        model = next(same, Machine(machine=name, accelerator=accelerator))
        base |= model.model_dump(include=_ACCELERATOR_COLUMNS)
    if like and like.machine.lower() != name.lower():
        base |= {"source": f"the price of {like.price_source}", "date": None, "note": None}
    if accelerator or "devices" in given or "price_per_hour" in given:
        base |= dict.fromkeys(_PRICE_COLUMNS)
        base["source"] = path
    elif "spot_price_per_hour" in given:
        base |= {"source": f"{base.get('source')}, and {path} for the spot price", "date": None}
    machine = Machine.model_validate(base | given)
    needed = ["devices", "device_gib", *(["capability"] if machine.kind != "tpu" else [])]
    lacking = [column for column in needed if machine.accelerator and not getattr(machine, column)]
    if not (like or accelerator):
        lacking = ["accelerator"]
    if lacking:
        raise UsageError(
            f"{path}: {name} has no {lacking[0]}.{suggest(name, table)} Fill in that column, or "
            "name a machine in the column `like`."
        )
    return machine
