"""Runs ray_cases.py, where it can in a network namespace of its own: Ray opens many ports."""

import sys

import pytest

from tests.support import ROOT, run_without_network

pytestmark = [pytest.mark.ci, pytest.mark.long]


@pytest.mark.parametrize(
    "cases",
    ["not extended", pytest.param("extended", marks=pytest.mark.extended)],
    ids=["one-server", "own-clusters"],
)
def test_replicas_on_a_real_local_ray(cases):
    options = ["-q", "-n0", "--tb=short", "-m", cases]
    run_without_network(sys.executable, "-m", "pytest", *options, ROOT / "tests/server/ray_cases.py")
