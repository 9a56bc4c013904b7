"""`auto` trains in bfloat16 where oneDNN uses AMX. The CPU's flags and the kernel are stand-ins."""

import types

import pytest

import trainer
from tests.support import runs
from trainer.config import Config
from trainer.runtime import amx
from trainer.runtime.cluster import Cluster
from trainer.runtime.devices import open_devices


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setattr(amx, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(amx, "kernel_offers_tiles", lambda: True)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    amx.CPU_INFO.write_text("flags\t: avx512_bf16 amx_bf16 amx_tile\n")
    return amx.CPU_INFO


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "mixed_bfloat16 (auto), since the CPU multiplies it with AMX"),
        ({"ONEDNN_MAX_CPU_ISA": "avx512_core_amx"}, "mixed_bfloat16 (auto)"),
        ({"flags": "avx512_bf16"}, "float32 (auto), since the CPU has no AMX"),
        ({"kernel": False}, "float32 (auto), since the kernel does not offer AMX"),
        ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "float32 (auto), since TF_ENABLE_ONEDNN_OPTS"),
        ({"DNNL_MAX_CPU_ISA": "AVX2"}, "float32 (auto), since DNNL_MAX_CPU_ISA"),
        ({"Runtime.xla": True}, "float32 (auto), since XLA does not use AMX"),
        ({"Runtime.precision": "float32"}, "float32, XLA off"),
    ],
)
def test_the_plan_says_what_was_chosen_and_why(flags, folders, monkeypatch, caplog, change, words):
    flags.write_text(change.get("flags", flags.read_text()))
    monkeypatch.setattr(amx, "kernel_offers_tiles", lambda: change.get("kernel", True))
    for name in filter(str.isupper, change):
        monkeypatch.setenv(name, change[name])
    settings = {key: value for key, value in change.items() if "." in key}
    trainer.train(runs.config(folders, None, settings), dry_run=True)
    assert words in caplog.text


@pytest.mark.parametrize(
    ("has_amx", "expected"),
    [((True, False), ["mixed_bfloat16", "float32"]), ((False, True), ["float32", "float32"])],
)
def test_each_launch_chooses_but_a_run_that_began_in_float32_stays_so(
    flags, folders, tmp_path, has_amx, expected
):
    for on_this_machine in has_amx:
        flags.write_text("amx_bf16" * on_this_machine)
        trainer.train(runs.config(folders, tmp_path / "run"), callbacks=[runs.StopAfterAnEpoch()])
    launches = runs.read_json(tmp_path / "run/run.json")["launches"]
    assert [launch["plan"]["precision"] for launch in launches] == expected


def test_one_worker_without_amx_keeps_all_in_float32():
    peers = types.SimpleNamespace(
        cluster=Cluster(), require_same=lambda *_: None, require_reachable=lambda: None
    )
    for others, expected in ((None, "mixed_bfloat16"), ("the CPU has no AMX", "float32")):
        peers.exchange = lambda own, others=others: [own, others]
        assert open_devices(Config(), peers, None).choices.precision == expected
