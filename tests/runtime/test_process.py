import os
import platform
import subprocess
import sys

import pytest

from trainer.runtime.process import prepare_process

# Fills and frees 50 MB of records twice, and prints the page faults of the second time.
TWO_WINDOWS = """
import resource
from trainer.runtime.process import prepare_process

prepare_process()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    window = [b"x" * (200_000 + n) for n in range(250)]
    del window
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults(**environment):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    return int(subprocess.check_output([sys.executable, "-c", TWO_WINDOWS], env=ours | environment))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_freed_memory_is_used_again_unless_the_user_has_tuned_malloc():
    assert page_faults() < 100
    assert page_faults(MALLOC_TRIM_THRESHOLD_="0") > 500


@pytest.mark.parametrize("flags", ["--xla_dump_to=here", "--xla_gpu_cuda_data_dir=/mine"])
def test_xla_is_given_the_wheels_ptxas_unless_the_user_names_one(tmp_path, monkeypatch, flags):
    (folder := tmp_path / "nvidia/cuda_nvcc").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": flags})
    for _ in range(2):
        prepare_process()
    ours = "" if "cuda" in flags else f' --xla_gpu_cuda_data_dir="{folder}"'
    assert os.environ["XLA_FLAGS"] == flags + ours
