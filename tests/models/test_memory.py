"""What the config alone predicts, against what a loaded model holds."""

import json

import pytest

from lab import LLM, LabError
from lab.engine import memory
from lab.kernels.abi import FORMATS, QUANTIZED
from lab.models.buffers import Result
from lab.models.checkpoint import Checkpoint
from tests.support import random_model

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture(scope="module")
def scale_model(tmp_path_factory):
    """The 70B model's proportions, at a thirty-second of its width."""
    folder = tmp_path_factory.mktemp("scale")
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 1}
    random_model(
        num_hidden_layers=5, vocab_size=384, bos_token_id=1, eos_token_id=2, **sizes
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_the_estimate_of_the_weights_is_within_5_percent(scale_model, name):
    llm = LLM(scale_model, **{"quantization" if name in QUANTIZED else "dtype": name})
    estimate = memory.weight_bytes(Checkpoint(scale_model), name)
    assert estimate == pytest.approx(llm.engine.model.graph.weight_bytes, rel=0.05)


def test_the_estimate_of_scratch_covers_the_buffers(scale_model):
    graph = LLM(scale_model).engine.model.graph
    results = [
        operand.base for call in graph.calls for operand in call.operands if isinstance(operand, Result)
    ]
    held = sum({result.tensor.data_ptr(): result.tensor.nbytes for result in results}.values())
    estimate = memory.scratch_bytes(graph.checkpoint, graph.capacity.tokens, graph.capacity.logit_rows)
    in_cpp = graph.capacity.tokens * 896 * 4  # The widest input of a matmul, packed.
    assert estimate == pytest.approx(held + in_cpp, rel=0.05)


def test_a_70b_model_in_int4_fits_where_it_has_room(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    checkpoint = Checkpoint(tmp_path)
    assert memory.weight_bytes(checkpoint, "int4") / memory.GIB == pytest.approx(39, rel=0.01)
    monkeypatch.setattr(memory, "free_addresses", lambda: None)
    monkeypatch.setattr(memory, "free_memory", lambda: 43 * memory.GIB)
    assert memory.fit(checkpoint, "bfloat16", "int4").context == 8192
    with pytest.raises(LabError, match="Lower max_num_batched_tokens"):
        memory.fit(checkpoint, "bfloat16", "int4", step_tokens=32768, sequences=64)
    monkeypatch.setattr(memory, "free_memory", lambda: int(39.5 * memory.GIB))  # The weights, but no step.
    with pytest.raises(memory.TooLargeError):
        memory.fit(checkpoint, "bfloat16", "int4")


def test_each_threads_scratch_comes_out_of_the_cache(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    checkpoint = Checkpoint(tmp_path)
    monkeypatch.setattr(memory, "free_addresses", lambda: None)
    monkeypatch.setattr(memory, "free_memory", lambda: 42 * memory.GIB)
    one, many = (memory.fit(checkpoint, "bfloat16", "int4", threads=count).blocks for count in (1, 64))
    block_bytes, widened_strip = 32 * 2 * 80 * 8 * 128 * 2, 64 * 28672 * 4
    assert 63 * widened_strip < (one - many) * block_bytes < 2 * 63 * widened_strip
