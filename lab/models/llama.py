"""Llama, and the families that are Llama with a few changes: Qwen2, Qwen3 and Granite."""

from dataclasses import dataclass
from typing import Any

from lab.models import rope
from lab.models.buffers import Result
from lab.models.graph import Graph
from lab.models.shape import Shape


@dataclass(frozen=True)
class Traits:
    """How a family differs from plain Llama."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norms_heads: bool = False  # RMSNorm on each query and key.
    embedding_scale: float = 1
    attention_scale: float | None = None  # None: one over the root of the head size.
    residual_scale: float = 1
    logits_scale: float = 1


def traits_of(config: Any) -> Traits:
    if config.model_type == "qwen2":
        return Traits(qkv_bias=True)
    if config.model_type == "qwen3":
        return Traits(config.attention_bias, config.attention_bias, norms_heads=True)
    if config.model_type == "granite":
        return Traits(
            config.attention_bias,
            config.attention_bias,
            config.mlp_bias,
            embedding_scale=config.embedding_multiplier,
            attention_scale=config.attention_multiplier,
            residual_scale=config.residual_multiplier,
            logits_scale=1 / config.logits_scaling,
        )
    return Traits(config.attention_bias, config.attention_bias, config.mlp_bias)


def unsupported(config: Any) -> dict[str, bool]:
    """The config options that would change the answer, and whether each has a value that we lack."""
    return {
        "hidden_act": config.hidden_act not in ("silu", "swish"),
        "rope_parameters": config.rope_parameters["rope_type"] not in rope.KINDS
        or config.rope_parameters.get("partial_rotary_factor", 1) != 1,
        "use_sliding_window": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
    }


def inner_size(config: Any) -> int:
    return int(config.intermediate_size)


def weights_in_a_layer(config: Any, shape: Shape) -> int:
    return shape.hidden * (2 * (shape.heads + shape.kv_heads) * shape.head_size + 3 * inner_size(config))


def define(g: Graph, config: Any) -> Result:
    """Record the forward pass, and return the logits."""
    shape, traits, epsilon = g.shape, traits_of(config), config.rms_norm_eps
    q_size, kv_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    angles = rope.angles(config, shape.head_size, g.capacity.context)

    def add_projection(x: Result, h: Result, name: str, bias: bool) -> None:
        if traits.residual_scale == 1:
            g.linear(h, {name: shape.hidden}, bias, add_to=x)
        else:
            g.scale(g.linear(h, {name: shape.hidden}, bias), traits.residual_scale, add_to=x)

    # region: forward-pass
    table, head = g.token_tables("model.embed_tokens", shape.hidden)
    # The residual stream: each block reads it, and adds its result to it.
    x = g.scale(g.embedding(table), traits.embedding_scale)
    for index in g.layers():
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        h = g.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        projections = {
            f"{attention}.q_proj": q_size,
            f"{attention}.k_proj": kv_size,
            f"{attention}.v_proj": kv_size,
        }
        qkv = g.matmul(h, g.load(projections, shape.hidden, traits.qkv_bias, sensitive=True))
        if traits.norms_heads:
            g.rms_norm_heads(qkv, f"{attention}.q_norm", range(shape.heads), epsilon)
            g.rms_norm_heads(
                qkv, f"{attention}.k_norm", range(shape.heads, shape.heads + shape.kv_heads), epsilon
            )
        g.rotary(qkv, angles)
        h = g.attention(qkv, traits.attention_scale)
        if index == shape.layers - 1:  # The cache is complete, so only rows that need logits go on.
            h, x = g.sampled_rows(h, x)
        add_projection(x, h, f"{attention}.o_proj", traits.out_bias)

        h = g.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        h = g.swiglu(h, f"{mlp}.gate_proj", f"{mlp}.up_proj", config.intermediate_size, traits.mlp_bias)
        add_projection(x, h, f"{mlp}.down_proj", traits.mlp_bias)

    return g.matmul(g.scale(g.rms_norm(x, "model.norm", epsilon), traits.logits_scale), head)
    # endregion: forward-pass
