"""Whether oneDNN multiplies bfloat16 with Intel's AMX, which is what makes it pay on a CPU."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
# The system call, its request for the states that a process may use, and the bit of AMX's tiles.
_ARCH_PRCTL, _GET_SUPPORTED, _TILE_DATA = 158, 0x1021, 18


def obstacle() -> str | None:
    """Why it does not, in words for the plan."""
    if not (CPU_INFO.exists() and "amx_bf16" in CPU_INFO.read_text().split()):
        return "the CPU has no AMX"
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() in ("0", "false"):
        return "TF_ENABLE_ONEDNN_OPTS turns off oneDNN, and so AMX"
    name = "ONEDNN_MAX_CPU_ISA" if os.environ.get("ONEDNN_MAX_CPU_ISA") else "DNNL_MAX_CPU_ISA"
    limit = os.environ.get(name, "").upper()
    if limit not in ("", "ALL", "DEFAULT") and "AMX" not in limit:
        return f"{name} keeps oneDNN from AMX"
    return None if kernel_offers_tiles() else "the kernel does not offer AMX, as Linux 5.16 does"


def kernel_offers_tiles() -> bool:
    supported = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(_ARCH_PRCTL, _GET_SUPPORTED, ctypes.byref(supported))
    return bool(supported.value >> _TILE_DATA & 1)
