"""Reads `speculative_config`. Its keys are vLLM's. Every command imports this file, so it avoids torch."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lab.engine.fields import Range, check_ranges, declare
from lab.errors import InputError
from lab.kernels.abi import QUANTIZED

NGRAM, DRAFT_MODEL = "ngram", "draft_model"
_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
_KEYS = {
    NGRAM: ("prompt_lookup_min", "prompt_lookup_max"),
    DRAFT_MODEL: ("model", "revision", "quantization"),
}


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """Who guesses, and how far."""

    method: str
    num_speculative_tokens: int = declare(3, Range(int, 1, 16))
    prompt_lookup_min: int = declare(2, Range(int, 1, 64))
    prompt_lookup_max: int = declare(4, Range(int, 1, 64))
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise InputError("prompt_lookup_min is above prompt_lookup_max. Lower it.")
        if self.method == DRAFT_MODEL and not (self.model and isinstance(self.model, str)):
            raise InputError("model must name a smaller model with the same tokenizer.")
        if not isinstance(self.revision, str | None):
            raise InputError("revision must be a branch, a tag or a commit.")
        if self.quantization not in (None, *QUANTIZED):
            raise InputError(f"quantization is {self.quantization!r}. Use int8 or int4, or leave it out.")

    def __str__(self) -> str:
        return f"speculation: up to {self.num_speculative_tokens} tokens, from {self.model or 'n-grams'}"


def read_speculation(asked: object) -> Speculation | None:
    """From a dictionary, or from the JSON of one, as a flag gives it. Nothing at all means no guessing."""
    try:
        values = _as_dictionary(asked)
        return _from_dictionary(values) if values else None
    except InputError as error:
        raise InputError(f"speculative_config: {error}", "speculative_config") from None


def _as_dictionary(asked: object) -> dict[str, Any]:
    if asked and isinstance(asked, str):
        try:
            asked = json.loads(asked)
        except ValueError as error:
            raise InputError(f"this is not JSON ({error}). In a shell, write '{_EXAMPLE}'.") from None
    if not asked:
        return {}
    if not isinstance(asked, Mapping):
        raise InputError(f"{asked!r} is not a dictionary. Give one such as {_EXAMPLE}.")
    return {key: value for key, value in asked.items() if value is not None}


def _from_dictionary(values: dict[str, Any]) -> Speculation:
    if values.get("model") in (NGRAM, "[ngram]"):  # As older versions of vLLM spell it.
        del values["model"]
        values.setdefault("method", NGRAM)
    if isinstance(values.get("model"), os.PathLike):
        values["model"] = os.fspath(values["model"])
    method = values.setdefault("method", DRAFT_MODEL if "model" in values else None)
    if method not in (NGRAM, DRAFT_MODEL):
        problem = "there is no method" if method is None else f"lab has no method {method!r}"
        raise InputError(f'{problem}. Give "method": "ngram", or a smaller "model".')

    known = ("method", "num_speculative_tokens", *_KEYS[method])
    for key in values:
        if key not in known:
            raise InputError(f"{method} has no setting {key!r}. Its settings are {', '.join(known)}.")

    # One end of the range, given alone, moves the other if it must.
    defaults: dict[str, Any] = {item.name: item.default for item in fields(Speculation)}
    shortest, longest = _KEYS[NGRAM]
    if isinstance(values.get(longest), int):
        values.setdefault(shortest, max(1, min(values[longest], defaults[shortest])))
    if isinstance(values.get(shortest), int):
        values.setdefault(longest, max(values[shortest], defaults[longest]))
    return Speculation(**values)
