"""The checks of a machine that take no time, which both `train` and `doctor` make."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import Literal

from trainer import storage
from trainer.errors import UsageError
from trainer.runtime import machine

log = logging.getLogger(__name__)

_VCPUS_PER_GPU = 8
_LIBTPU = "0.0.14"
_OLDEST_DRIVER = (525, 60, 13)
_FIRST_CUDNN_WITHOUT_V100 = (9, 11)
_FIRST_CORRECT_PTXAS = (12, 6, 85)
_CAPABILITIES = ((6, 0), (10, 0))
"""The lowest compute capability that TensorFlow drives, and the first that is too new."""


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""

    @property
    def message(self) -> str:
        return f"{self.detail} {self.remedy}".strip()


def _check(name: str, good: bool, detail: str, remedy: str, fatal: bool = True) -> Check:
    if good:
        return Check(name, "ok", detail)
    return Check(name, "failed" if fatal else "warning", detail, remedy)


def enforce(checks: Iterable[Check]) -> None:
    """Raises for the first failed check, and logs the warnings before it."""
    for check in checks:
        if check.status == "failed":
            raise UsageError(check.message)
        if check.status == "warning":
            log.warning(check.message)


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def libraries(uses_gpus: bool) -> Iterator[Check]:
    """Checks the libraries and drivers. Call it first, since a fault can abort TensorFlow's import.

    `uses_gpus` is false only if every accelerator is to be ignored.
    """
    wheels = {n: v for n in ("tensorflow", "tensorflow-tpu") if (v := machine.installed(n))}
    listed = " and ".join(f"{name} {version}" for name, version in wheels.items())
    yield _check(
        "TensorFlow",
        len(wheels) < 2,
        f"Installed: {listed or 'another build'}.",
        "They overwrite each other. In a new environment, install one of requirements/ with "
        "pip install --no-deps -r.",
    )
    if "tensorflow-tpu" in wheels:
        version = machine.installed("libtpu")
        detail = f"libtpu {version or 'is missing'}."
        yield _check("libtpu", version == _LIBTPU, detail, f"Run pip install libtpu=={_LIBTPU}.")
    if uses_gpus and (chips := machine.tpu_generation()):
        yield tpu_support(chips)
    driver = machine.gpu_driver() if uses_gpus else None
    if driver is None:
        return
    yield _check(
        "driver",
        _parse_version(driver) >= _OLDEST_DRIVER,
        f"NVIDIA driver {driver}.",
        "CUDA 12 needs 525.60.13 or later. For a V100, install a proprietary one up to R580.",
    )
    capabilities = machine.gpu_capabilities()
    for major, minor in sorted(set(capabilities)):
        yield _check(
            "GPU",
            _CAPABILITIES[0] <= (major, minor) < _CAPABILITIES[1],
            f"A GPU of compute capability {major}.{minor}.",
            "TensorFlow 2.20 drives only 6.0 to 9.0: from the P100 to the H100 and H200, and not "
            "the B200 or the RTX 50 series. Use another machine, or set Runtime.device = 'cpu'.",
        )
    if (ptxas := machine.installed("nvidia-cuda-nvcc-cu12")) and (9, 0) in capabilities:
        yield _check(
            "ptxas",
            _parse_version(ptxas) >= _FIRST_CORRECT_PTXAS,
            f"ptxas {ptxas} with compute capability 9.0.",
            "It miscompiles clamps for this GPU. Run pip install nvidia-cuda-nvcc-cu12==12.9.86.",
        )
    if cudnn := machine.installed("nvidia-cudnn-cu12"):
        capability = min(capabilities, default=(9, 9))
        yield _check(
            "cuDNN",
            capability >= (7, 5) or _parse_version(cudnn) < _FIRST_CUDNN_WITHOUT_V100,
            f"cuDNN {cudnn} with compute capability {capability[0]}.{capability[1]}.",
            "cuDNN 9.11 dropped the V100. Run pip install nvidia-cudnn-cu12==9.3.0.75.",
        )


def tpu_support(chips: machine.TpuGeneration) -> Check:
    remedy = "TensorFlow 2.20 drives only the v2 to the v6e. Use one of those."
    return _check("TPU", chips.supported, f"A TPU {chips.name}.", remedy)


def host(gpus: int, decoded: bool = False) -> Iterator[Check]:
    cores = machine.cpu_count()
    yield _check(
        "vCPUs",
        decoded or cores >= _VCPUS_PER_GPU * gpus,
        f"{cores} vCPUs" + (f" for {gpus} GPUs." if gpus else "."),
        f"Feeding a GPU from JPEGs takes about {_VCPUS_PER_GPU}. Use a larger machine, or decode "
        "them once with `prepare --decoded --short_side 320`.",
        fatal=False,
    )
    if os.path.isdir("/dev/shm"):
        size = shutil.disk_usage("/dev/shm").total
        yield _check(
            "shared memory",
            gpus < 2 or size >= machine.GIB,
            f"/dev/shm has {size / 2**20:,.0f} MiB.",
            "NCCL may need more. Pass --shm-size=1g to docker run.",
            fatal=False,
        )


def free_space(folder: str, needed: int) -> Check:
    if storage.is_remote(folder):
        return Check("free space", "ok", "The run folder is in a bucket.")
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    free = shutil.disk_usage(folder).free
    return _check(
        "free space",
        free >= needed,
        f"{folder} has {free / 1e9:,.2f} GB free; checkpoints need {needed / 1e9:,.2f} GB more.",
        "Free some space, or choose another --model_dir.",
    )


def checkpoint_room(folder: str, parameters: int, keep: int, copies: int = 2) -> Check:
    """Checks the space for `keep` checkpoints, the best one and the one being written.

    Each holds `copies` float32 values for every parameter.
    """
    checkpoints, store = storage.join(folder, "checkpoints"), storage.store_for(folder)
    used = 0
    if not storage.is_remote(folder):
        used = sum(
            store.stat(storage.join(checkpoints, e.name)).size for e in store.entries(checkpoints)
        )
    size = 4 * copies * parameters
    return free_space(folder, max((keep + 2) * size - used, size))
