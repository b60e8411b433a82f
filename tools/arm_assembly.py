"""Finds the loops in GCC's assembly for Arm, and asks llvm-mca how many cycles an iteration takes."""

import re
import subprocess
from collections.abc import Iterator

from lab.errors import MissingToolError
from lab.kernels.toolchain import which

# The instructions that each core can start in a cycle. llvm-mca's defaults are wider than the real cores.
DISPATCH = {"n1": 4, "n2": 5, "v1": 8, "v2": 8}
# The multiply-adds in one instruction.
MULTIPLY_ADDS = {"fmla": 4, "bfdot": 8, "bfmmla": 16, "sdot": 16, "smmla": 32}
# Enough for the cycles of filling the pipeline to be under 1% of the whole.
SIMULATED_INSTRUCTIONS = 15_000

Lines = list[str]


def function(assembly: str, name: str) -> Lines:
    """The labels and instructions of the function whose mangled name has the pattern `name` in it."""
    found = re.search(rf"^_ZN\w*?{name}\S*:\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)
    if not found:
        raise LookupError(f"The compiler made no function that matches {name}. Was it renamed or inlined?")
    lines = [line.partition("//")[0].strip() for line in found[1].splitlines()]
    return [line for line in lines if re.match(r"\.L\d+:|[a-z]", line)]


def named(lines: Lines, *names: str) -> Lines:
    """The instructions that have one of these names."""
    return [line for line in lines if line.split()[0] in names]


def multiplies(lines: Lines) -> Lines:
    return named(lines, *MULTIPLY_ADDS)


def spills(lines: Lines) -> int:
    """How many instructions store, or load from the stack."""
    return sum(bool(re.match(r"st|.*\[(sp|x29)", line)) for line in lines)


def loops(lines: Lines) -> Iterator[slice]:
    """Each stretch from a label to a conditional branch back to it."""
    for end, line in enumerate(lines):
        branch = re.fullmatch(r"(?:b\.?\w\w|[ct]bn?z)\s.*(\.L\d+)", line)
        if branch and f"{branch[1]}:" in lines[:end]:
            yield slice(lines.index(f"{branch[1]}:"), end + 1)


def inner_loops(lines: Lines) -> list[slice]:
    """The loops that nothing can jump into."""
    return [loop for loop in loops(lines) if sum(line.endswith(":") for line in lines[loop]) == 1]


def busiest_inner_loop(lines: Lines) -> Lines:
    busiest = max((lines[loop] for loop in inner_loops(lines)), key=lambda loop: len(multiplies(loop)))
    if not multiplies(busiest):
        raise LookupError("No innermost loop multiplies. Has the one that does gained a loop or a branch?")
    return busiest


def cycles(lines: Lines, core: str) -> float:
    """Cycles for each iteration of these lines, in the steady state. llvm-mca takes no branch."""
    if not (mca := which("llvm-mca-19") or which("llvm-mca")):
        raise MissingToolError("This needs llvm-mca 19. On Debian or Ubuntu: sudo apt install llvm-19")
    instructions = [line for line in lines if not line.endswith(":")]
    iterations = SIMULATED_INSTRUCTIONS // len(instructions)
    command = [mca, "-mtriple=aarch64", f"-mcpu=neoverse-{core}", f"-dispatch={DISPATCH[core]}"]
    command += [f"-iterations={iterations}", "-all-views=false", "-summary-view"]
    text = re.sub(r"\.L\d+", ".", "\n".join(instructions))
    # LLVM refuses two of GCC's spellings: a negative byte in 64 bits, and PRFM for the PRFUM that it means.
    text = re.sub(r"(\.16b, 0x)f{14}", r"\1", text)
    text = re.sub(r"prfm(?=.*, -\d+\])", "prfum", text)
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / iterations
