"""The devices to compile for, from their makers' specifications."""

import dataclasses

from trainer.runtime.choices import Hardware

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    cores: int
    fpus_per_core: int
    gigahertz: float
    bytes_per_second: float
    l2_bytes: int
    threads_per_core: int
    shared_bytes_per_core: int
    overlay: tuple[str, ...] = ()
    batch = 256

    @property
    def hardware(self) -> Hardware:
        return Hardware("gpu", self.name, 1, self.memory_bytes, self.capability)

    @property
    def description(self) -> dict[str, str]:
        """A GpuTargetConfigProto, as text."""
        major, minor = self.capability
        fields = {
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.gigahertz,
            "memory_bandwidth": int(self.bytes_per_second),
            "device_memory_size": self.memory_bytes,
            "l2_cache_size": self.l2_bytes,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads_per_core,
            "registers_per_block_limit": 65536,
            "registers_per_core_limit": 65536,
            "shared_memory_per_block": 48 * KIB,
            # From Ampere on, the driver keeps 1 KiB of each block's.
            "shared_memory_per_block_optin": self.shared_bytes_per_core - (KIB if major > 7 else 0),
            "shared_memory_per_core": self.shared_bytes_per_core,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
        }
        listed = " ".join(f"{key}: {value}" for key, value in fields.items())
        return {
            "gpu": 'platform_name: "CUDA" dnn_version_info { major: 9 minor: 3 } gpu_device_info { '
            f"cuda_compute_capability {{ major: {major} minor: {minor} }} {listed} }}"
        }


@dataclasses.dataclass(frozen=True)
class Tpu:
    generation: str
    topology: str
    """Of eight cores."""
    memory_bytes: int
    """Of one core."""
    overlay = ("hardware/tpu_vm.gin",)
    batch = 128

    @property
    def hardware(self) -> Hardware:
        return Hardware("tpu", f"TPU {self.generation} core", 1, self.memory_bytes)

    @property
    def description(self) -> dict[str, str]:
        return {"tpu": f"{self.generation}:{self.topology}"}


TARGETS: dict[str, Gpu | Tpu] = {
    "v100": Gpu(
        "V100",
        (7, 0),
        16_935_419_904,
        80,
        64,
        1.53,
        898e9,
        6 * MIB,
        2048,
        96 * KIB,
        ("hardware/p3_8xlarge.gin",),
    ),
    "a10g": Gpu("A10G", (8, 6), 22 * GIB, 80, 128, 1.71, 600e9, 6 * MIB, 1536, 100 * KIB),
    "a100": Gpu("A100", (8, 0), 40 * GIB, 108, 64, 1.41, 1555e9, 40 * MIB, 2048, 164 * KIB),
    "h100": Gpu("H100", (9, 0), 79 * GIB, 132, 128, 1.98, 3352e9, 50 * MIB, 2048, 228 * KIB),
    "tpu-v2": Tpu("v2", "2x2", 8 * GIB),
    "tpu-v3": Tpu("v3", "2x2", 16 * GIB),
    "tpu-v4": Tpu("v4", "2x2x1", 16 * GIB),
    "tpu-v5e": Tpu("v5e", "2x4", 16 * GIB),
    "tpu-v6e": Tpu("v6e", "2x4", 32 * GIB),
}
