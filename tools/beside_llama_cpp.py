"""Prints the table in docs/performance.md: `python tools/beside_llama_cpp.py [FORMAT...]`.

It needs the `peers` extra, and measures LAB_MODEL if that is set. llama.cpp is timed with both of its
attention settings, and each cell names the faster, which its ratio is to.
"""

import argparse
import statistics

from lab.bench.llama_cpp import LlamaCpp, keep_faster
from lab.bench.workloads import Workload, format_named, lab_generate, load_llm, measure
from lab.kernels.abi import FORMATS
from lab.models import default_model

CASES = {
    "prefill": Workload("Prefill 512", sequences=1, prompt=512, new=1),
    "decode": Workload("Decode 128", sequences=1, prompt=1, new=128),
    "batch": Workload("16 answers of 64", sequences=16, prompt=16, new=64),
    "long": Workload("2,048 prompt + 64", sequences=1, prompt=2048, new=64),
}


def print_row(name: str, workloads: list[Workload], rounds: int) -> None:
    llm = load_llm(default_model(), name)
    config = llm.engine.config
    engines = {"lab": lab_generate(llm), **LlamaCpp(default_model(), name, config.threads.count).engines()}
    print(f"| {name} |", end="", flush=True)
    for workload in workloads:
        rates = measure(engines, workload, config.shape.vocabulary, rounds)
        attention = keep_faster(rates)
        ours, theirs = rates["lab"], rates["llama.cpp"]
        ratio = statistics.median(a / b for a, b in zip(ours.rounds, theirs.rounds, strict=True))
        print(f" {ours.median:,.0f} ({ratio:.2f}x, {attention}) |", end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", type=format_named, default=FORMATS, metavar="FORMAT")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    workloads = [CASES[case] for case in options.cases]
    print(f"| Format | {' | '.join(workload.name for workload in workloads)} |")
    print("|---" * (1 + len(workloads)) + "|")
    for name in options.formats:
        print_row(name, workloads, options.rounds)
