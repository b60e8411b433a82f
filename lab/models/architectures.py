"""Which definition runs which checkpoint. Each is a module with the four functions that gpt2.py has."""

from types import ModuleType

from lab.errors import InputError
from lab.models import gpt2, llama, opt, rope
from lab.models.checkpoint import Checkpoint
from lab.models.part import Part
from lab.models.shape import Shape

ARCHITECTURES = {"llama": llama, "qwen2": llama, "qwen3": llama, "granite": llama, "opt": opt, "gpt2": gpt2}


def architecture_of(checkpoint: Checkpoint) -> ModuleType:
    """The definition for this checkpoint. An option that it does not implement is refused."""
    kind = checkpoint.settings.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise InputError(
            f"{checkpoint.name} has model_type {kind!r}, which lab does not run. "
            f"Choose a model of type {', '.join(ARCHITECTURES)}."
        )
    config, settings = checkpoint.config, checkpoint.settings
    options = ARCHITECTURES[kind].unsupported(config) | {
        # The format has no way to hold GPT-2's Conv1D layers. Asking for the scheme also checks it.
        "quantization_config": bool(checkpoint.scheme) and kind == "gpt2",
        "is_causal": settings.get("is_causal") is False,
        "pruned_heads": bool(settings.get("pruned_heads")),
        "sliding_window": bool(getattr(config, "sliding_window", None))
        and not hasattr(config, "layer_types"),
    }
    for option, is_unsupported in options.items():
        if is_unsupported:
            raise InputError(
                f"{checkpoint.name} sets {option} to {getattr(config, option, settings.get(option))!r}, "
                "which lab does not implement. Choose a checkpoint without it."
            )
    rope.check_numbers(config)
    return ARCHITECTURES[kind]


def count_weights(checkpoint: Checkpoint, part: Part | None = None) -> int:
    """In the model, or a part of it, from the config alone. Norms, biases and positions are too few to count."""
    part = part or Part(Shape.of(checkpoint.config))
    layer: int = architecture_of(checkpoint).weights_in_a_layer(checkpoint.config, part.shape)
    others = layer - part.shape.hidden * part.shape.qkv_size
    return len(part.layers) * others // part.ranks + count_sensitive_weights(checkpoint, part)


def count_sensitive_weights(checkpoint: Checkpoint, part: Part | None = None) -> int:
    """Those that int4 leaves in int8: the token tables, and each layer's query, key and value matrices."""
    part = part or Part(Shape.of(checkpoint.config))
    qkv = (len(part.heads) + 2 * len(part.kv_heads)) * part.shape.head_size
    return len(part.layers) * part.shape.hidden * qkv + weights_in_token_tables(checkpoint, part)


def weights_in_token_tables(checkpoint: Checkpoint, part: Part) -> int:
    """The first stage has the embedding, and the last the output layer."""
    config, tables = checkpoint.config, part.is_first_stage + part.is_last_stage
    width: int = getattr(config, "word_embed_proj_dim", part.shape.hidden)  # OPT's may be narrower.
    return len(part.vocabulary) * width * (min(tables, 1) if config.tie_word_embeddings else tables)
