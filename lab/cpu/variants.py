"""The builds of the kernels, and which of them a CPU can run."""

import os
from dataclasses import dataclass, field, replace

from lab.cpu.description import Cpu
from lab.errors import InputError


@dataclass(frozen=True)
class Variant:
    """One build of the kernels: the compiler flags that make it, and the CPU features it needs."""

    name: str
    architecture: str | None  # None: any.
    needs: tuple[str, ...]  # The CPU flags without which it would die of SIGILL.
    flags: tuple[str, ...]  # Never -march=native: a library must not depend on who built it.
    native_bfloat16: bool = False
    # Whether this machine uses its bfloat16 instructions, and why. lab/kernels/widening.py decides.
    bfloat16_note: str | None = field(default=None, compare=False, repr=False)

    def runs_on(self, cpu: Cpu) -> bool:
        return self.architecture in (None, cpu.architecture) and cpu.features.issuperset(self.needs)

    def widened(self) -> "Variant":
        """The same build without its bfloat16 instructions. It keeps those for int8."""
        flags = tuple(flag.removesuffix("+bf16") for flag in self.flags if flag != "-mavx512bf16")
        return replace(self, flags=flags, native_bfloat16=False)


def _x86(name: str, *needs: str) -> Variant:
    flags = tuple("-m" + flag.replace("_", "") for flag in needs)
    return Variant(name, "x86_64", needs, ("-march=x86-64", *flags), "avx512_bf16" in needs)


_NEON_DOT = ("asimd", "atomics", "asimddp")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first.
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant(
            "neon_bf16",
            "aarch64",
            (*_NEON_DOT, "i8mm", "bf16"),
            ("-march=armv8.2-a+dotprod+i8mm+bf16",),
            True,
        ),
        Variant("neon_dot", "aarch64", _NEON_DOT, ("-march=armv8.2-a+dotprod",)),
        Variant("neon", "aarch64", ("asimd",), ("-march=armv8-a",)),
        _x86("avx512_bf16", *_AVX512, "avx512_vnni", "avx512_bf16"),
        _x86("avx512_vnni", *_AVX512, "avx512_vnni"),
        _x86("avx512", *_AVX512),
        _x86("avx2", *_AVX2),
        Variant("vsx", "ppc64le", ("vsx", "arch_3_00"), ("-mcpu=power9", "-mtune=power10")),
        Variant("scalar", None, (), ("-DLAB_SCALAR", "-fno-tree-vectorize", "-fno-tree-slp-vectorize")),
    )
}


def variant_named(name: str) -> Variant:
    try:
        return VARIANTS[name.strip().lower().replace("-", "_")]
    except KeyError:
        raise InputError(f"There is no variant {name!r}. Choose from {', '.join(VARIANTS)}.") from None


def runnable_variants(cpu: Cpu) -> list[Variant]:
    return [variant for variant in VARIANTS.values() if variant.runs_on(cpu)]


def choose_variant(cpu: Cpu) -> Variant:
    return runnable_variants(cpu)[0]


def bfloat16_variant(cpu: Cpu) -> Variant:
    """The variant with bfloat16 instructions for this CPU's architecture, whether or not it can run it."""
    return VARIANTS["neon_bf16" if cpu.architecture == "aarch64" else "avx512_bf16"]


def candidates(cpu: Cpu, name: str | None = None) -> list[Variant]:
    """The variants to try on this CPU, best first: only one, if `name` or LAB_VARIANT gives it."""
    name = name or os.environ.get("LAB_VARIANT")
    if not name:
        return runnable_variants(cpu)
    variant = variant_named(name)
    if not variant.runs_on(cpu):
        missing = ", ".join(flag for flag in variant.needs if flag not in cpu.features)
        usable = ", ".join(other.name for other in runnable_variants(cpu))
        raise InputError(
            f"This {cpu.architecture} CPU cannot run the {variant.name} variant: it lacks {missing}. "
            f"Set LAB_VARIANT to one of {usable}, or leave it unset."
        )
    return [variant]
