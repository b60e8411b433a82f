"""The reporters' own commands and requests. Tiny models stand in, under the real ones' names in a hub cache."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import LLAMA3_ROPE, edit_json, fetch, lab_serve, save_tiny_model, send


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    models = {
        "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", "bfloat16"),
        "qwen/Qwen1.5-0.5B-Chat": ("qwen2", "bfloat16"),
        "facebook/opt-125m": ("opt", "float16"),
    }
    for name, (kind, dtype) in models.items():
        repository = cache / f"models--{name.replace('/', '--')}"
        save_tiny_model(repository / "snapshots" / ("0" * 40), kind, dtype)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def answers_the_reporters_requests(server):
    complete, chat = server.client.completions.create, server.client.chat.completions.create
    endless = {"model": server.model, "extra_body": {"ignore_eos": True}}
    pizza = complete(prompt=["How to make pizza"], max_tokens=100, temperature=0, **endless)
    assert (len(pizza.choices), pizza.usage.completion_tokens) == (1, 100)
    assert complete(prompt="San Francisco is a", max_tokens=7, **endless).usage.completion_tokens == 7
    reply = chat(messages=[{"role": "assistant", "content": "Hello"}], temperature=0.6, **endless)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 256)
    for body, status in [(b'{"prompt": "Hi"}', 200), (b"prompt=\xff", 400)]:
        assert (
            fetch(server, "/v1/completions", body, {"Content-Type": "application/octet-stream"})[0] == status
        )
    return reply.choices[0].message


@pytest.mark.parametrize(
    ("command", "dtype", "casts"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", "bfloat16", 0),
        ("Qwen/Qwen2.5-0.5B-Instruct --dtype float16", "float16", 1),
        ("Qwen/Qwen2.5-0.5B-Instruct --dtype float32", "float32", 0),
        ("qwen/Qwen1.5-0.5B-Chat --dtype float16", "float16", 1),
    ],
)
def test_qwen(hub, command, dtype, casts):
    with lab_serve(*command.split(), **hub) as server:
        answers_the_reporters_requests(server)
    assert server.model == command.split()[0]
    assert f"chose {dtype}" in server.output
    assert (
        server.output.count("Casting")
        == server.output.count("Casting torch.bfloat16 to torch.float16.")
        == casts
    )


def test_llama_3_2_in_float16(tmp_path):
    save_tiny_model(tmp_path, "llama", "float16", tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE)
    with lab_serve("--device", "cpu", "--model", tmp_path) as server:
        answers_the_reporters_requests(server)
    assert "chose float16" in server.output


def test_deepseek_r1_with_a_cache_larger_than_memory(tmp_path):
    save_tiny_model(tmp_path, "qwen2", "bfloat16")
    flags = "--enable-reasoning --reasoning-parser deepseek_r1 --trust-remote-code"
    flags += " --served-model-name R114B --dtype float32"
    gib = max(64, 2 * psutil.virtual_memory().total >> 30)
    with lab_serve(f"{tmp_path}/", *flags.split(), VLLM_CPU_KVCACHE_SPACE=str(gib)) as server:
        assert [model.id for model in server.client.models.list()] == ["R114B"]
        assert answers_the_reporters_requests(server).reasoning_content
    assert f"Lowered the KV cache from {gib} to" in server.output


def test_llama_3_1_without_the_parallel_flags(tmp_path):
    """tests/split/ray_cases.py runs it with them."""
    save_tiny_model(tmp_path, "llama", "bfloat16", rope_parameters=LLAMA3_ROPE, eos_token_id=[256, 257, 258])
    own = "--no-enable-chunked-prefill --max-num-seqs 2 --max-num-batched-tokens 256"
    with lab_serve(tmp_path, "--dtype=bfloat16", *own.split()) as server:
        answers_the_reporters_requests(server)
        stopped = server.client.completions.create(model=server.model, prompt="Hi", logit_bias={"258": 100})
        assert stopped.choices[0].finish_reason == "stop"
    assert "Casting" not in server.output


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux can place threads")
def test_opt_offline_on_those_of_the_listed_cpus_that_exist(hub):
    script = """
from lab import LLM, SamplingParams
llm = LLM("facebook/opt-125m")
(result,) = llm.generate("Hello, my name is", SamplingParams(max_tokens=5, ignore_eos=True))
print(llm.engine.config.dtype.chosen, len(result.outputs[0].token_ids), *llm.engine.config.threads.cpus)
"""
    cpu = min(os.sched_getaffinity(0))
    env = os.environ | hub | {"VLLM_CPU_KVCACHE_SPACE": "24", "VLLM_CPU_OMP_THREADS_BIND": f"{cpu},9000-9016"}
    run = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert run.stdout == f"float16 5 {cpu}\n"
    assert "lists 18 CPUs, of which 1 can be used here" in run.stderr


def test_sigterm_lets_an_open_stream_finish(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", max_position_embeddings=4096)
    with lab_serve(tmp_path) as server:
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with send(server, "/v1/completions", body).getresponse() as response:
            psutil.Process(server.pid).children()[0].send_signal(signal.SIGTERM)
            *events, last = response.read().decode().split("\n\n")[:-1]
        assert server.wait() == 0
    assert (len(events), last) == (4000, "data: [DONE]")
    assert json.loads(events[-1].removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
