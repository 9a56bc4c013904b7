"""A user's benchmark file: which machine it ran on, and which of its results fits a run."""

from __future__ import annotations

import dataclasses
import math
import os

import pydantic

from trainer import storage
from trainer.config import Config, operative
from trainer.errors import UsageError
from trainer.estimates.workload import Workload
from trainer.machines import GIB, Machine, check_price
from trainer.records.benchmark import BenchmarkFile, Result
from trainer.runtime.choices import Choices, Hardware

# A driver keeps some of a device's memory for itself.
_MEMORY_TOLERANCE = 0.15
_MAX_BATCH_RATIO = 4
_WORKLOAD_SETTINGS = (
    "Model.freeze",
    "Model.blur",
    "Model.blur_pool",
    "Model.cross_replica_batch_norm",
    "Recipe.sam_rho",
    "Recipe.sam_every_steps",
    "Recipe.teacher",
)
_AUGMENTATION = ("Input.augment", "Input.color_jitter")


class _Host(pydantic.BaseModel):
    devices: Hardware
    cpu_cores: int
    memory_bytes: int


@dataclasses.dataclass(frozen=True)
class Benchmark:
    path: str
    file: BenchmarkFile
    machine: Machine
    """The machine that the file describes."""
    config: Config
    """The benchmark's settings that decide whether a result fits a run."""

    @classmethod
    def read(cls, path: str) -> Benchmark:
        store = storage.store_for(path)
        if not store.exists(path) or store.is_dir(path):
            raise UsageError(f"There is no file {path}. Give --benchmark what `benchmark` wrote.")
        file = BenchmarkFile.read(path)
        check_price(file.price_per_hour or 0, f"The price_per_hour in {path}")
        used = {k: v for k, v in file.settings.items() if k in _WORKLOAD_SETTINGS + _AUGMENTATION}
        try:
            # The user's own augmentation is stored by name, and need not be at hand.
            config = Config().updated(operative.without_training_code(used))
        except UsageError as error:
            raise UsageError(f"{path} has a damaged setting: {error} {file.REMEDY}") from None
        try:
            host = _Host(**file.hardware)
            major, minor = host.devices.compute_capability or (0, 0)
            machine = Machine(
                machine=os.path.basename(path).removesuffix(".json"),
                accelerator=host.devices.name.removesuffix(" core"),
                devices=host.devices.count,
                device_gib=host.devices.memory_bytes / GIB,
                capability=major + minor / 10 or None,
                vcpus=host.cpu_cores,
                host_gib=host.memory_bytes / GIB,
                price_per_hour=file.price_per_hour,
                source=path,
            )
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise UsageError(
                f"{path} does not say what hardware it ran on ({'.'.join(map(str, first['loc']))}: "
                f"{first['msg'].lower()}). {file.REMEDY}"
            ) from None
        return cls(path, file, machine, config)

    @property
    def augmented(self) -> bool:
        return self.config.input.has_operations

    def has_same_devices(self, machine: Machine) -> bool:
        own = self.machine
        memories = own.device_gib or 0, machine.device_gib or 0
        return machine.has(own.accelerator or "") and math.isclose(
            *memories, rel_tol=_MEMORY_TOLERANCE
        )

    def ran_on(self, machine: Machine) -> bool:
        own = self.machine
        same_host = machine.devices == own.devices and machine.vcpus in (None, own.vcpus)
        return same_host and self.has_same_devices(machine)

    def result(
        self, machine: Machine, work: Workload, choices: Choices, batch: int | None, data: str
    ) -> Result | None:
        """Returns the fastest result at the nearest batch. On another host only synthetic fits."""
        fits = self.has_same_devices(machine) if data == "synthetic" else self.ran_on(machine)
        now, before = work.config.settings(), self.config.settings()
        if not fits or any(before[key] != now[key] for key in _WORKLOAD_SETTINGS):
            return None
        wanted = ("ok", work.network, data, choices.precision, choices.xla, choices.replicas, 1)

        def batch_ratio(result: Result) -> float:
            size = result.batch_size
            return max(size / batch, batch / size) if batch and size != "auto" else 1

        candidates = (
            r
            for r in self.file.results
            if (r.status, r.model, r.data, r.precision, r.xla, r.devices, r.workers) == wanted
            and batch_ratio(r) <= _MAX_BATCH_RATIO
            and not r.generated_images
            # Results from before fused layers existed say 'auto', and count as plain.
            and work.config.runtime.fused_layers in ("auto", r.fused_layers is True)
        )
        return min(
            candidates, key=lambda r: (batch_ratio(r), -(r.images_per_second or 0)), default=None
        )
