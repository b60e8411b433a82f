"""64 clients and 2,000 mixed requests, some with tools or a schema.

A tenth are malformed, and a tenth are dropped midway or stall.
"""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import psutil
import pytest

from lab import SamplingParams
from tests.support import (
    eventually,
    fetch,
    half_send,
    lab_serve,
    open_socket,
    save_tiny_model,
    send,
    send_without_reading,
)

pytestmark = pytest.mark.extended

MALFORMED = [b"{", b"\xff", {"prompt": [-1]}, {"prompt": ""}, {"prompt": "a" * 2048}, {"prompt": "a", "n": 0}]
GREEDY = {"temperature": 0, "max_tokens": 20}


def stall(server, draw, body):
    """A connection that stays open, and says nothing, stops mid-request, or never reads its answer."""
    kind = draw.choice(["silent", "half sent", "unread"])
    if kind == "silent":
        return open_socket(server)
    if kind == "half sent":
        return half_send(server, "/v1/completions", 30_000)
    return send_without_reading(server, "/v1/completions", body | {"stream": True, "logprobs": 5})


def ask_for_a_shape(server, draw, prompt, with_tools):
    """No two requests have the same schema, so that any grammar which is kept shows in the memory."""
    value = draw.randrange(10**6)
    schema = {
        "type": "object",
        "properties": {"a": {"const": value}},
        "required": ["a"],
        "additionalProperties": False,
    }
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 200}
    if with_tools:
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        body |= {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "f"}}}
    else:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    status, text = fetch(server, "/v1/chat/completions", body)
    assert status == 200, text
    message = json.loads(text)["choices"][0]["message"]
    answer = message["tool_calls"][0]["function"]["arguments"] if with_tools else message["content"]
    assert json.loads(answer) == {"a": value}
    return status


def visit(server, prompts, stalled, seed):
    """One request: its status, and if it was greedy, its prompt and answer."""
    draw = random.Random(seed)
    prompt = draw.choice(prompts)
    if seed % 10 == 0:
        return fetch(server, "/v1/completions", draw.choice(MALFORMED))[0], None, None
    if seed % 10 == 1:
        body = {"prompt": prompt, "max_tokens": 140, "ignore_eos": True, "stream": seed % 20 == 1}
        if seed % 50 == 1:
            stalled.enter_context(closing(stall(server, draw, body)))
            return None, None, None
        connection = send(server, "/v1/completions", body)
        if body["stream"]:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        return connection.close(), None, None
    if seed % 20 == 2:
        return ask_for_a_shape(server, draw, prompt, with_tools=seed % 40 == 2), None, None
    if seed % 10 < 5:
        body = {"messages": [{"role": "user", "content": prompt}], "n": 2, "max_tokens": 9, "logprobs": True}
        return fetch(server, "/v1/chat/completions", body | {"stream": seed % 2 == 0})[0], None, None
    status, text = fetch(server, "/v1/completions", GREEDY | {"prompt": prompt, "stream": seed % 2 == 0})
    events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
    return status, prompt, "".join(json.loads(event)["choices"][0]["text"] for event in events)


def test_soak(tmp_path, tiny_llm):
    model = save_tiny_model(tmp_path, max_position_embeddings=2048)  # The same weights, with room for tools.
    draw = random.Random(0)
    prompts = [
        "shared start " * draw.randrange(6) + "".join(draw.choices("abcdé", k=n)) for n in range(1, 31)
    ]
    alone = {p: tiny_llm.generate(p, SamplingParams(**GREEDY))[0].outputs[0].text for p in prompts}
    cache = str(
        80 * 32 * tiny_llm.engine.config.cache_bytes_per_token / 2**30
    )  # Too small, so answers are preempted.

    with lab_serve(model, VLLM_CPU_KVCACHE_SPACE=cache) as server, ThreadPoolExecutor(64) as clients:
        (process,) = psutil.Process(server.pid).children()
        results, memory = [], []
        for first in range(0, 2000, 500):
            with ExitStack() as stalled:
                results += clients.map(partial(visit, server, prompts, stalled), range(first, first + 500))
                memory.append(process.memory_info().rss)
                assert fetch(server, "/health")[0] == 200
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_ratio")
        assert eventually(lambda: all(f"lab_{name} 0.0\n" in fetch(server, "/metrics")[1] for name in gauges))

    print("Resident MB after each 500:", [round(size / 1e6, 1) for size in memory])
    assert [status for status, _, _ in results] == ([400, None] + [200] * 8) * 200
    assert [text for _, prompt, text in results if prompt] == [
        alone[prompt] for _, prompt, _ in results if prompt
    ]
    assert memory[-1] - memory[0] < 10e6
    assert not re.search(r"^WARNING 5\d\d for ", server.output, re.MULTILINE)
    assert "Traceback" not in server.output
