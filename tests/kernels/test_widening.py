"""Whether to use a CPU's bfloat16 instruction. The measurements are made up, so nothing depends on a clock."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
import typer.testing

from lab import LLM
from lab.cli import app, machine
from lab.course.setup import doctor
from lab.cpu import VARIANTS, Cpu
from lab.cpu.resources import Threads
from lab.errors import InputError
from lab.kernels import loader, widening

ARM, X86 = VARIANTS["neon_bf16"], VARIANTS["avx512_bf16"]
CPU = Cpu("aarch64", frozenset(ARM.needs), "Apple M2")
SLOW, FAST = {"float32": 100e9, "bfloat16": 50e9}, {"float32": 100e9, "bfloat16": 400e9}


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(widening, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("LAB_VARIANT", raising=False)
    return tmp_path / "bfloat16"


def never():
    pytest.fail("It measured.")


@pytest.mark.parametrize(
    ("ratio", "native"), [(4, True), (2, True), (0.95, True), (0.6, False), (0.5, False)]
)
def test_only_a_clearly_slower_instruction_is_left_out_and_the_decision_is_kept(ratio, native):
    first = widening.settle(CPU, ARM, lambda: {"float32": 80e9, "bfloat16": ratio * 80e9})
    assert (first.name, first.native_bfloat16) == ("neon_bf16", native)
    assert f"{ratio:.2f} times as fast" in first.bfloat16_note
    for later in (widening.settle(CPU, ARM, never), widening.settle(CPU, ARM)):
        assert (later, later.bfloat16_note) == (first, first.bfloat16_note)


def test_widening_keeps_the_int8_instructions():
    assert ARM.widened().flags == ("-march=armv8.2-a+dotprod+i8mm",)
    assert X86.widened().flags == VARIANTS["avx512_vnni"].flags


def test_an_emulators_timings_decide_nothing():
    variant = widening.settle(CPU, ARM, lambda: {"float32": 0.5e9, "bfloat16": 0.05e9})
    assert variant == ARM
    assert "emulator" in variant.bfloat16_note


def test_a_variant_without_the_instruction_is_not_timed(kept):
    assert widening.settle(CPU, VARIANTS["neon_dot"], never).bfloat16_note is None
    assert not kept.exists()


def test_another_cpu_that_shares_the_cache_decides_for_itself():
    assert widening.settle(CPU, ARM, lambda: SLOW) == ARM.widened()
    assert widening.settle(replace(CPU, name="Graviton3"), ARM, lambda: FAST) == ARM
    assert widening.settle(CPU, ARM, never) == ARM.widened()


def test_engines_that_start_together_measure_once_and_agree():
    calls = count()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda _: widening.settle(CPU, ARM, lambda: FAST if next(calls) else SLOW), range(8))
    assert (set(found), next(calls)) == ({ARM.widened()}, 1)


@pytest.mark.parametrize("damage", [b"", b"\xff\0", b"[]", b'{"format_version": 1, "widen": true}'])
def test_a_damaged_decision_is_made_again(kept, damage):
    widening.settle(CPU, ARM, lambda: FAST)
    (file,) = kept.glob("*.json")
    file.write_bytes(damage)
    assert widening.settle(CPU, ARM, lambda: SLOW) == ARM.widened()
    assert json.loads(file.read_text()) == {
        "format_version": 1,
        "widen": True,
        "float32_flops": 100e9,
        "bfloat16_flops": 50e9,
    }


def test_a_cache_that_cannot_be_written_means_native_without_measuring(kept):
    kept.touch()  # Unlike a folder's permissions, this stops root too.
    variant = widening.settle(CPU, ARM, never)
    assert variant == ARM
    assert f"no measurement can be kept in {kept}" in variant.bfloat16_note


def test_a_decision_that_is_lost_to_a_full_disk_is_not_used(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert widening.settle(CPU, ARM, lambda: SLOW) == ARM


def test_the_user_has_the_last_word(monkeypatch):
    widening.settle(CPU, ARM, lambda: SLOW)
    monkeypatch.setenv("LAB_BFLOAT16", " Native")
    assert widening.settle(CPU, ARM, never) == ARM
    monkeypatch.setenv("LAB_BFLOAT16", "widen")
    assert widening.settle(replace(CPU, name="Graviton3"), ARM, never) == ARM.widened()
    monkeypatch.setenv("LAB_BFLOAT16", "yes")
    with pytest.raises(InputError, match="native, widen or auto"):
        widening.settle(CPU, ARM, never)


def test_lab_cpu_and_doctor_tell_the_decision_and_make_none(monkeypatch):
    for module in (machine, doctor):
        monkeypatch.setattr(module, "detect", lambda: CPU)

    def told():
        return [" ".join(typer.testing.CliRunner().invoke(app, ["cpu"]).stdout.split()), doctor._cpu()[1]]

    assert all("bfloat16 native, since it has not been timed yet" in text for text in told())
    widening.settle(CPU, ARM, lambda: SLOW)
    assert all("bfloat16 widened to float32, since" in text and "0.50 times" in text for text in told())


def test_the_engine_builds_what_was_decided_and_logs_it(tiny, monkeypatch):
    """Any CPU can play this: the native build is scalar's, with the flag that widening takes away."""
    scalar = VARIANTS["scalar"]
    native = replace(scalar, flags=(*scalar.flags, "-mavx512bf16"), native_bfloat16=True)
    path, built = loader.build(scalar), []
    monkeypatch.setattr(loader, "candidates", lambda *_: [native])
    monkeypatch.setattr(loader, "build", lambda variant, echo: built.append(variant) or path)
    monkeypatch.setattr(widening, "measure", lambda _: SLOW)
    lines = LLM(tiny, dtype="bfloat16").engine.config.lines()
    assert built == [native, scalar]
    assert lines[1].startswith(
        "bfloat16: widened to float32, since this CPU's bfloat16 multiply measured 0.50"
    )


def test_the_measurement_runs_the_real_loops():
    peaks = widening.measure(loader.load("scalar", Threads(1)))
    assert peaks.keys() == {"float32", "bfloat16"}
    assert min(peaks.values()) > 0
