"""GPT-2: learned positions, LayerNorm, and matrices that are stored as [inputs, outputs]."""

from typing import Any

from lab.kernels.abi import ACTIVATIONS
from lab.models.buffers import Result
from lab.models.graph import Graph
from lab.models.shape import Shape


def unsupported(config: Any) -> dict[str, bool]:
    return {
        "activation_function": config.activation_function not in ACTIVATIONS,
        "add_cross_attention": bool(getattr(config, "add_cross_attention", False)),
    }


def inner_size(config: Any) -> int:
    """The width of the MLP."""
    return int(config.n_inner or 4 * config.n_embd)


def weights_in_a_layer(config: Any, shape: Shape) -> int:
    return shape.hidden * (4 * shape.hidden + 2 * inner_size(config))


def define(g: Graph, config: Any) -> Result:
    shape, epsilon = g.shape, config.layer_norm_epsilon
    scale = shape.head_size**-0.5 if config.scale_attn_weights else 1

    def linear(h: Result, name: str, outputs: int, add_to: Result | None = None) -> Result:
        layer = g.load({name: outputs}, h.shape[1], bias=True, sensitive="c_attn" in name, transposed=True)
        return g.matmul(h, layer, add_to)

    table, head = g.token_tables("transformer.wte", shape.hidden)
    x = g.scale(g.embedding(table), 1, add_to=g.position_embedding("transformer.wpe"))
    for index in g.layers():
        layer = f"transformer.h.{index}"

        qkv = linear(g.layer_norm(x, f"{layer}.ln_1", epsilon), f"{layer}.attn.c_attn", 3 * shape.hidden)
        h = g.attention(qkv, scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale)
        if index == shape.layers - 1:
            h, x = g.sampled_rows(h, x)
        linear(h, f"{layer}.attn.c_proj", shape.hidden, add_to=x)

        h = linear(g.layer_norm(x, f"{layer}.ln_2", epsilon), f"{layer}.mlp.c_fc", inner_size(config))
        linear(g.activation(h, config.activation_function), f"{layer}.mlp.c_proj", shape.hidden, add_to=x)

    return g.matmul(g.layer_norm(x, "transformer.ln_f", epsilon), head)
