"""The environment variables and process settings that must precede TensorFlow's import."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
import random
import subprocess
import sys
from collections.abc import Iterator

from trainer.errors import UsageError

# TensorFlow's native code prints these lines whatever TF_CPP_MIN_LOG_LEVEL says.
_NOISE = (
    rb"WARNING: All log messages before absl::InitializeLog|[IW]\d{4} \d\d:\d\d:"
    rb"|.*Unable to register cu\w+ factory|fully_quantize: |INFO: Created TensorFlow Lite XNNPACK"
    # It tries each compiled program as text, and then reads it as the binary file that it is.
    rb"|.*Error parsing text-format tensorflow.XlaSerializedCacheEntry"
)
_FILTER = f"""
import contextlib, os, re, signal, sys
for number in signal.SIGTERM, signal.SIGUSR1:  # Slurm signals every process of a task.
    signal.signal(number, signal.SIG_IGN)
for line in sys.stdin.buffer:
    if not re.match({_NOISE!r}, line):
        with contextlib.suppress(OSError):
            os.write(2, line)
"""
# The keys are glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 2**30, -2: 2**26, -3: 2**25}
_ACCELERATOR_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "TPU_LOAD_LIBRARY",
    "NEXT_PLUGGABLE_DEVICE_USE_C_API",
    "TF_PLUGGABLE_DEVICE_LIBRARY_PATH",
)
_withheld: dict[str, str | None] = {}
_is_ours = True


def leave_process_alone() -> None:
    """From now on the library changes no environment variable, signal handler or allocator setting.

    docs/python.md lists what the caller then takes on.
    """
    global _is_ours
    _is_ours = False


def is_ours() -> bool:
    """Whether the library may change the process. `leave_process_alone` turns this off."""
    return _is_ours


def in_notebook() -> bool:
    """A kernel lives on after a command, with all that its user has made."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def tpu_name(configured: str | None) -> str | None:
    """The TPU to connect to over the network; None for this machine's own, or none at all."""
    name = configured or os.environ.get("TPU_NAME")
    return None if name in (None, "", "local") else name


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def prepare_process(tpu: str | None = None) -> None:
    """Sets TensorFlow's switches, except those that the user has set."""
    if not _is_ours:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Reads from gs:// fetch exactly what is asked for, and the readers keep their own buffers.
    # Otherwise each takes a block of 64 MiB, or in the TPU build 512 MiB, cached up to 160 GiB.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")
    os.environ.setdefault("GCS_READ_CACHE_MAX_SIZE_MB", "0")
    _use_the_wheels_ptxas()
    _keep_freed_memory()
    if tpu_name(tpu):
        if "tensorflow" in sys.modules and "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" in os.environ:
            raise UsageError(
                "Reading the configuration started TensorFlow on this machine's TPU, before "
                "Runtime.tpu was known. Name the pod in the environment variable TPU_NAME instead."
            )
        # A pod's coordinator leaves the chips to the workers.
        leave_tpu_chips_alone()
    elif has_libtpu() and os.environ.get("TPU_LOAD_LIBRARY") != "0":
        library = importlib.import_module("libtpu").get_library_path()
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)


def _use_the_wheels_ptxas() -> None:
    """Points XLA at the wheel's ptxas. It would prefer a toolkit's, and CUDA 13 has no V100."""
    flags, folder = os.environ.get("XLA_FLAGS", ""), _find_on_python_path("nvidia/cuda_nvcc")
    if folder and "xla_gpu_cuda_data_dir" not in flags:
        os.environ["XLA_FLAGS"] = f'{flags} --xla_gpu_cuda_data_dir="{folder}"'.strip()


def _find_on_python_path(name: str) -> str | None:
    return next(filter(os.path.exists, (os.path.join(folder, name) for folder in sys.path)), None)


def _keep_freed_memory() -> None:
    """Stops glibc from returning each shuffle window to the system and faulting in the next."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for parameter, value in _MALLOC_SETTINGS.items():
            mallopt(parameter, value)


def leave_tpu_chips_alone() -> None:
    """Keeps this process from opening the TPU chips, which only one process can hold."""
    if not _is_ours:
        return
    os.environ["TPU_LOAD_LIBRARY"] = "0"
    os.environ.pop("NEXT_PLUGGABLE_DEVICE_USE_C_API", None)
    os.environ.pop("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", None)


@contextlib.contextmanager
def accelerators_left_alone() -> Iterator[None]:
    """Hides the accelerators, so that a command can import TensorFlow beside a running job."""
    global _withheld
    earlier, before = _withheld, {name: os.environ.get(name) for name in _ACCELERATOR_VARIABLES}
    _withheld = earlier or before
    leave_tpu_chips_alone()
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    try:
        yield
    finally:
        _withheld = earlier
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def environment_with_accelerators() -> dict[str, str]:
    """Returns the environment as it would be without `accelerators_left_alone`."""
    return {name: value for name, value in (os.environ | _withheld).items() if value is not None}


def child_environment() -> dict[str, str]:
    """Returns the environment for a child that uses the accelerators and the user's model."""
    # Our own path holds the folder of the user's model, if there is one.
    return environment_with_accelerators() | {"PYTHONPATH": os.pathsep.join(sys.path)}


def filter_native_logs() -> None:
    """Drops TensorFlow's start-up chatter from standard error, and lets all else through.

    The filter is a process, not a thread, so that a crash's last messages still get out.
    """
    sys.stderr.flush()
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    read_end, write_end = os.pipe()
    subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _FILTER],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.dup2(write_end, 2)
    os.close(read_end)
    os.close(write_end)
    sys.stderr = terminal


@contextlib.contextmanager
def callers_random_state_kept() -> Iterator[None]:
    """Keras seeds Python's and NumPy's generators along with its own."""
    import numpy as np

    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
