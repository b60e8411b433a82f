"""The warnings under a profile, on made-up times."""

from types import SimpleNamespace

import pytest

from lab.profile import noise


@pytest.mark.parametrize(
    ("seconds", "other_cores", "expected"),
    [
        ([1, 1.1, 0.95], 0.1, []),
        ([1, 1, 1, 1, 9], 0, []),  # The median sets one slow round aside.
        ([1, 1, 2], 0, ["differ by ±25%"]),
        ([1], 0, ["Run 3 rounds"]),
        ([2, 2, 2], 1, ["kept 1.0 cores busy"]),  # Steady, and still wrong.
    ],
)
def test_each_doubt_names_its_cause(seconds, other_cores, expected):
    doubts = noise.doubts_about([[1] * len(seconds), seconds], len(seconds), other_cores)
    assert all(words in doubt for words, doubt in zip(expected, doubts, strict=True))


def test_other_work_is_what_our_cpus_did_for_others(monkeypatch):
    def set_clocks(wall, ours, cpus):
        monkeypatch.setattr(
            noise, "time", SimpleNamespace(perf_counter=lambda: wall, process_time=lambda: ours)
        )
        monkeypatch.setattr(
            noise.psutil, "cpu_times", lambda percpu: [SimpleNamespace(**cpu) for cpu in cpus]
        )

    monkeypatch.setattr(noise, "allowed_cpus", lambda: {0, 2})
    set_clocks(wall=10, ours=1, cpus=[{"user": 5}, {"user": 5}, {"user": 5}])
    others = noise.OtherWork()
    set_clocks(wall=12, ours=3, cpus=[{"user": 7}, {"user": 7}, {"user": 5, "steal": 1, "idle": 1}])
    assert others.cores() == 0.5
