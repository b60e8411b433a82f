"""What a user may ask of an engine. A field of `Options` is a keyword of `LLM` and a flag of the commands.

Every command imports this file, so it must not import torch.
"""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields
from numbers import Integral
from typing import Any, TypeVar

from lab.engine.dtypes import canonical
from lab.engine.fields import Range, check_ranges, declare
from lab.engine.foreign import without_foreign
from lab.engine.speculation.settings import read_speculation
from lab.errors import InputError
from lab.kernels.abi import QUANTIZED

STEP_TOKENS = 512
_COUNT = Range(int, 1, 1 << 24)
_RANKS = Range(int, 1, 1024)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for, under vLLM's names. `resolve` turns it into what this machine will do."""

    dtype: object = declare("auto", help="auto (the checkpoint's), float32, bfloat16 or float16.")
    quantization: str | None = declare(None, help="int8 or int4: quantize the weights at load.")
    max_model_len: int | None = declare(None, _COUNT, help="The context, if less than the model's.")
    enable_prefix_caching: bool = declare(True, help="Reuse the work on a prompt's start.")
    max_num_seqs: int = declare(64, _COUNT, help="The most answers in one step.")
    max_num_batched_tokens: int | None = declare(
        None, _COUNT, help=f"The most tokens in one step. Default: {STEP_TOKENS}; unchunked, the context."
    )
    enable_chunked_prefill: bool = declare(True, help="Split long prompts between steps.")
    trust_remote_code: bool = declare(
        False, help="Let transformers run the model's config and tokenizer code."
    )
    revision: str | None = declare(None, help="A hub model's branch, tag or commit.")
    seed: int | None = declare(None, Range(Integral), help="Makes requests without a seed repeatable.")
    chat_template: str | None = declare(None, help="A Jinja template or its file, in place of the model's.")
    generation_config: str = declare(
        "auto", help="auto takes sampling defaults from the model's generation_config.json; vllm does not."
    )
    speculative_config: object = declare(
        None, help='Guess ahead, as JSON: {"method": "ngram"}, or {"model": A_SMALLER_ONE}.'
    )
    tensor_parallel_size: int = declare(1, _RANKS, help="Split each layer between this many processes.")
    pipeline_parallel_size: int = declare(1, _RANKS, help="Divide the layers between this many stages.")
    distributed_executor_backend: str | None = declare(
        None, help="ray, which a split model always uses. `lab serve` also runs replicas on it."
    )

    @property
    def is_split(self) -> bool:
        return self.tensor_parallel_size * self.pipeline_parallel_size > 1

    def __post_init__(self) -> None:
        read_speculation(self.speculative_config)
        canonical(self.dtype)
        if self.quantization not in (None, *QUANTIZED):
            raise InputError(
                f"Unknown quantization {self.quantization!r}. Use int8 or int4, or leave it out.",
                "quantization",
            )
        if self.generation_config not in ("auto", "vllm"):
            raise InputError(
                f"generation_config is {self.generation_config!r}. Use auto or vllm.", "generation_config"
            )
        check_ranges(self)
        # vLLM's mp is one machine's processes, and its uni is one process.
        backends = (None, "ray", "mp") if self.is_split else (None, "ray", "mp", "uni")
        if self.distributed_executor_backend not in backends:
            raise InputError(
                f"distributed_executor_backend is {self.distributed_executor_backend!r}. Use ray, or leave it out.",
                "distributed_executor_backend",
            )

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], model: str | os.PathLike[str] | None = None
    ) -> "Options":
        """As `Options(**keywords)`, but it knows vLLM's other keywords, and has advice for a misspelt one."""
        keywords = without_foreign(keywords, model)
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name in known:
                continue
            advice = f"The options are {', '.join(known)}."
            if close := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
                advice = f"Did you mean {close[0]!r}?"
            raise TypeError(f"Unexpected keyword argument {name!r}. {advice}")
        return cls(**keywords)


Function = TypeVar("Function", bound=Callable[..., None])


def spell_out_options(
    function: Function, annotate: Callable[[Field[Any]], object] = lambda option: option.type
) -> Function:
    """Show a function's last parameter, `**options`, as a keyword for each option, to help() and Typer."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(
            option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotate(option)
        )
        for option in fields(Options)
        if option.name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
    return function
