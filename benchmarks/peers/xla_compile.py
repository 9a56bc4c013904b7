"""Compiles FOLDER/program.mlir for a device that is not there. Run it only without a network.

python xla_compile.py FOLDER '{"tpu": TOPOLOGY, "cores": N}' | '{"gpu": TARGET_CONFIG, "cores": 1}'
"""

import json
import os
import re
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path


def compile_for(devices: list, program: str):
    import numpy as np
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = xla_client.DeviceAssignment.create(
        np.array([[device.id] for device in devices])
    )
    return devices[0].client.compile(program, options)


def for_tpu(program: str, topology: str, cores: int) -> tuple[str, dict[str, int]]:
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v3-8",
        # The lock keeps two processes from one set of chips, and a compile takes none.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    os.environ.pop("TPU_LOAD_LIBRARY", None)  # Set by a caller that must not load it itself.
    from jax.experimental.topologies import get_topology_desc

    executable = compile_for(get_topology_desc(topology, "tpu").devices[:cores], program)
    memory, cost = executable.get_compiled_memory_stats(), executable.cost_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return executable.hlo_modules()[0].to_string(), {
        "bytes": int(cost["bytes accessed"]),
        "memory_bytes": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "flops": int(cost.get("flops", 0)),
    }


def for_gpu(program: str, target_config: str, dump: Path) -> tuple[str, dict[str, int]]:
    """This compiler tells nothing through its interface, so its dump is read."""
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer= --xla_dump_to={dump} "
        f"--xla_gpu_cuda_data_dir={sysconfig.get_path('purelib')}/nvidia/cuda_nvcc"
    )
    import jax.extend
    from jax.experimental.topologies import get_topology_desc
    from jaxlib.xla_client import _xla

    def dumped(ending: str) -> str:
        return next(dump.glob(f"*{ending}.txt")).read_text()

    topology = get_topology_desc("", "cuda", topology="1x1x1", target_config=target_config)
    compile_for(topology.devices, program)
    # Afterwards the convolutions are calls to cuDNN, which count for nothing.
    before = _xla.hlo_module_from_text(dumped("before_optimizations"))
    cost = _xla.hlo_module_cost_analysis(jax.extend.backend.get_backend("cpu"), before)
    return dumped("gpu_after_optimizations"), {
        "memory_bytes": int(re.search(r"used: (\d+)", dumped("memory-usage-report"))[1]),
        "flops": int(cost.get("flops", 0)),
    }


if __name__ == "__main__":
    if any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        sys.exit("libtpu would query a metadata server. Run this under `unshare --net`.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    folder, target = Path(sys.argv[1]), json.loads(sys.argv[2])
    text = (folder / "program.mlir").read_text()
    with tempfile.TemporaryDirectory() as scratch:
        if "tpu" in target:
            optimised, figures = for_tpu(text, target["tpu"], target["cores"])
        else:
            optimised, figures = for_gpu(text, target["gpu"], Path(scratch))
    (folder / "optimised.hlo").write_text(optimised)
    (folder / "figures.json").write_text(json.dumps(figures))
