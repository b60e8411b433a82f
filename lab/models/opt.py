"""OPT: learned positions and LayerNorm. The 350M size norms after each block, and has narrow embeddings."""

from typing import Any

from lab.kernels.abi import ACTIVATIONS
from lab.models.buffers import Result
from lab.models.graph import Graph
from lab.models.shape import Shape

EPSILON = 1e-5


def unsupported(config: Any) -> dict[str, bool]:
    return {
        "activation_function": config.activation_function not in ACTIVATIONS,
        "layer_norm_elementwise_affine": not config.layer_norm_elementwise_affine,
    }


def inner_size(config: Any) -> int:
    return int(config.ffn_dim)


def weights_in_a_layer(config: Any, shape: Shape) -> int:
    return shape.hidden * (4 * shape.hidden + 2 * inner_size(config))


def define(g: Graph, config: Any) -> Result:
    shape, bias, norms_first = g.shape, config.enable_bias, config.do_layer_norm_before
    decoder, width = "model.decoder", config.word_embed_proj_dim

    def norm(x: Result, name: str, applies: bool) -> Result:
        return g.layer_norm(x, name, EPSILON) if applies else x

    table, head = g.token_tables(f"{decoder}.embed_tokens", width)
    x = g.position_embedding(f"{decoder}.embed_positions", skip=2)
    if width == shape.hidden:
        g.scale(g.embedding(table), 1, add_to=x)
    else:
        g.linear(g.embedding(table), {f"{decoder}.project_in": shape.hidden}, add_to=x)
    for index in g.layers():
        layer = f"{decoder}.layers.{index}"

        h = norm(x, f"{layer}.self_attn_layer_norm", norms_first)
        projections = {f"{layer}.self_attn.{letter}_proj": shape.hidden for letter in "qkv"}
        h = g.attention(g.matmul(h, g.load(projections, shape.hidden, bias, sensitive=True)))
        if index == shape.layers - 1:
            h, x = g.sampled_rows(h, x)
        g.linear(h, {f"{layer}.self_attn.out_proj": shape.hidden}, bias, add_to=x)
        x = norm(x, f"{layer}.self_attn_layer_norm", not norms_first)

        h = g.linear(
            norm(x, f"{layer}.final_layer_norm", norms_first), {f"{layer}.fc1": config.ffn_dim}, bias
        )
        g.linear(g.activation(h, config.activation_function), {f"{layer}.fc2": shape.hidden}, bias, add_to=x)
        x = norm(x, f"{layer}.final_layer_norm", not norms_first)

    x = norm(x, f"{decoder}.final_layer_norm", norms_first and not config._remove_final_layer_norm)
    return g.matmul(x if width == shape.hidden else g.linear(x, {f"{decoder}.project_out": width}), head)
