"""A benchmark file. docs/formats.md describes the format."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, field_validator
from pydantic_core import PydanticCustomError

from trainer.records.document import Document, Record

# The limits lie far beyond any measurement, and keep what is worked out from one finite.
_Count = Annotated[int, Field(strict=True, ge=1, le=2**31)]
_Whole = Annotated[int, Field(strict=True, ge=0, le=2**63)]
_Amount = Annotated[float, Field(strict=True, ge=0, le=1e12)]
_Speed = Annotated[float, Field(strict=True, ge=1e-6, le=1e12)]


class Cell(Record):
    """One point of a sweep, as it was asked for."""

    model: str
    batch_size: _Count | Literal["auto"]
    precision: str
    devices: _Count | Literal["auto"]
    update: str
    data: str
    input_threads: _Count | Literal["auto"]
    fused_layers: StrictBool | Literal["auto"] = "auto"

    def __str__(self) -> str:
        words = [self.model, self.data]
        labelled = {
            "batch": self.batch_size,
            "devices": self.devices,
            "threads": self.input_threads,
        }
        words += [f"{name} {value}" for name, value in labelled.items() if value != "auto"]
        if self.fused_layers != "auto":
            words.append("fused" if self.fused_layers else "plain")
        return ", ".join(words + [word for word in (self.precision, self.update) if word != "auto"])


class Method(Record):
    warmup_steps: _Whole
    steps: _Count
    runs: _Count


class Result(Cell):
    """A cell's measurements, with each `auto` resolved if the cell got that far."""

    cell: Cell
    status: Literal["ok", "out_of_memory", "unsupported", "failed"]
    reason: str | None = None
    workers: _Count = 1
    strategy: str | None = None
    xla: StrictBool | None = None
    resize_on: str | None = None
    image_size: _Count | None = None
    generated_images: StrictBool = False
    method: Method | None = None
    shortened: StrictBool = False
    images_per_second: _Speed | None = None
    stdev: _Amount | None = None
    run_seconds: list[_Amount] = []
    compile_seconds: _Amount | None = None
    input_wait_share: _Amount | None = None
    peak_host_bytes: _Whole | None = None
    peak_device_bytes: _Whole | None = None
    watts: _Amount | None = None
    images_per_joule: _Amount | None = None

    @classmethod
    def for_cell(cls, cell: Cell, **fields: Any) -> Result:
        return cls(**{**cell.model_dump(), "cell": cell, **fields})


class _Devices(Record):
    kind: Literal["cpu", "gpu", "tpu"]
    name: str
    count: _Count
    memory_bytes: _Whole | None = None
    compute_capability: tuple[_Whole, _Whole] | None = None


class _Hardware(Record):
    """The machine that a benchmark ran on. It is empty until a cell has found the devices."""

    devices: _Devices | None = None
    cpu: str | None = None
    cpu_cores: _Count | None = None
    memory_bytes: _Whole | None = None


class BenchmarkFile(Document):
    REMEDY = "Correct it, choose another file, or run the benchmark again."

    started_at: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    settings: dict[str, Any]
    price_per_hour: _Amount | None = None
    results: list[Result]
    verdict: str = ""

    @field_validator("hardware")
    @classmethod
    def _check_hardware(cls, hardware: dict[str, Any]) -> dict[str, Any]:
        devices = hardware.get("devices")
        # A CPU is described by the host's own fields.
        if isinstance(devices, dict) and devices.get("kind") == "cpu":
            devices = {"name": "CPU", "count": 1} | devices
        _Hardware.model_validate(hardware | {"devices": devices})
        return hardware

    @field_validator("results")
    @classmethod
    def _check_timed(cls, results: list[Result]) -> list[Result]:
        for number, result in enumerate(results):
            is_timed = result.status == "ok" or result.images_per_second
            for key in ("images_per_second", "batch_size", "devices", "image_size"):
                if is_timed and getattr(result, key) in (None, "auto"):
                    reason = "result {number} was timed, but has no number for {key}"
                    raise PydanticCustomError("untimed", reason, {"number": number, "key": key})
        return results
