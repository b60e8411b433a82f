"""How to turn logits into tokens, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from lab.engine.fields import Range, check_ranges, declare
from lab.engine.structured import Rules, StructuredOutputsParams
from lab.errors import InputError

MOST_LOGPROBS = 20
_BIAS = Range(Real, -100, 100)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is sampled. The fields have vLLM's names and meanings; docs/api.md describes each."""

    n: int = declare(1, Range(Integral, 1))
    max_tokens: int | None = declare(16, Range(Integral, 0))
    min_tokens: int = declare(0, Range(Integral, 0))
    temperature: float = declare(1.0, Range(Real, 0, 1_000_000))
    top_k: int = declare(0, Range(Integral, -1))
    top_p: float = declare(1.0, Range(Real, 0, 1))
    min_p: float = declare(0.0, Range(Real, 0, 1))
    seed: int | None = declare(None, Range(Integral))
    presence_penalty: float = declare(0.0, Range(Real, -2, 2))
    frequency_penalty: float = declare(0.0, Range(Real, -2, 2))
    repetition_penalty: float = declare(1.0, Range(Real, 0.001, 1000))
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = declare(None, Range(Integral, 0, MOST_LOGPROBS))
    prompt_logprobs: int | None = declare(None, Range(Integral, 0, MOST_LOGPROBS))
    structured_outputs: StructuredOutputsParams | Rules | None = None

    def __post_init__(self) -> None:
        check_ranges(self)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | Rules | None):
            raise InputError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")
        if self.seed == -1:  # How clients of vLLM and llama.cpp say "no seed".
            object.__setattr__(self, "seed", None)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens is {self.min_tokens}, but max_tokens is {self.max_tokens}. Raise max_tokens.",
                "min_tokens",
            )
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise InputError("stop_token_ids must be a list of token ids.", "stop_token_ids")
        if not isinstance(self.stop, str | Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise InputError("stop must be a string or a list of strings, none of them empty.", "stop")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers.", "logit_bias")
        for bias in (self.logit_bias or {}).values():
            _BIAS.check("logit_bias", bias)

    @property
    def adjusts_logits(self) -> bool:
        """Whether there is a bias or a penalty."""
        counts_matter = self.presence_penalty or self.frequency_penalty
        return bool(self.logit_bias or counts_matter or self.repetition_penalty != 1)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
