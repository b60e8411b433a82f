"""For the cases on a real Ray."""

import json
import re
from pathlib import Path

import psutil

from tests.support import eventually

ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}


def ranks_in(log):
    return [psutil.Process(int(number)) for number in re.findall(r"; process (\d+) at ", log)]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(has_ended, processes)))


def shared_memory_of(process):
    """The files that a rank has mapped to meet the others in, as Linux describes them."""
    return set(re.findall(r"\S*lab-ranks-.*", Path(f"/proc/{process.pid}/maps").read_text()))


def last_event(response):
    with response:
        *_, last, done = response.read().decode().split("\n\n")[:-1]
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))
