"""Prints a split model's speed over a whole one's, for docs/splitting.md: `python tools/split_speed.py`.

The ranks share the cores that the one process has to itself, and the engines take turns. It needs Ray, and
by default downloads SmolLM2-1.7B-Instruct, which is 3.4 GB.
"""

import argparse
import statistics

from lab.bench.workloads import WORKLOADS, lab_generate, load_llm, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--format", default="bfloat16")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=2)
    parser.add_argument("--pipeline-parallel-size", "-pp", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sizes = {name: value for name, value in vars(arguments).items() if name.endswith("_size")}
    split, whole = (
        load_llm(arguments.model, arguments.format, max_model_len=1024, **options) for options in (sizes, {})
    )
    all_weights = whole.engine.model.graph.weight_bytes
    print(f"Whole: {all_weights / 1e6:,.0f} MB of weights, {whole.engine.config.threads}")
    for report in split.engine.ranks.reports:
        print(f"{report.part}: {report.weight_bytes / all_weights:.1%} of them, {report.threads}")

    engines = {"whole": lab_generate(whole), "split": lab_generate(split)}
    for workload in WORKLOADS:
        rates = measure(engines, workload, whole.engine.config.shape.vocabulary, arguments.rounds)
        ratios = [ours / its for ours, its in zip(rates["split"].rounds, rates["whole"].rounds, strict=True)]
        print(
            f"{workload.name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"of {rates['whole'].median:.1f} tokens a second"
        )


if __name__ == "__main__":
    main()
