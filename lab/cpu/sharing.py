"""Divides a machine's cores between the ranks of a split model that run on it."""

import os

from lab.cpu import resources
from lab.cpu.resources import BIND, Threads, choose_threads
from lab.errors import InputError


def by_numa_node(cpus: tuple[int, ...]) -> list[list[int]]:
    """The CPUs in groups that share their nearest memory: usually a socket each."""
    groups: dict[str, list[int]] = {}
    for cpu in cpus:
        nodes = (resources.ROOT / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
        groups.setdefault(next((node.name for node in nodes), ""), []).append(cpu)
    return list(groups.values())


def _run_of(cpus: list[int], index: int, runs: int) -> tuple[int, ...]:
    return tuple(cpus[len(cpus) * index // runs : len(cpus) * (index + 1) // runs])


def threads_of_rank(index: int, ranks: int, most: int | None = None) -> Threads:
    """For one of the `ranks` on this machine. `most` is how many CPUs Ray has set aside for it."""
    lists = os.environ.get(BIND, "").count("|") + 1
    if lists > 1:
        if lists < ranks:
            raise InputError(
                f"{BIND} has {lists} lists of CPUs, and this machine has {ranks} ranks. Give one for each."
            )
        return choose_threads(index)
    whole = choose_threads()
    if whole.reason == "set by LAB_THREADS":
        return whole
    if whole.count < ranks:
        return Threads(1, f"{ranks} ranks take turns on {whole.count} cores, which is slow")
    if most is not None and most < whole.count // ranks:
        return Threads(most, "the CPUs that Ray had free")  # Not pinned: others are using some cores.
    if not whole.cpus:
        return Threads(whole.count // ranks, f"a share of {whole}")

    nodes = by_numa_node(whole.cpus)
    on_a_node, left_over = divmod(ranks, len(nodes))
    if len(nodes) > 1 and not left_over and on_a_node <= min(map(len, nodes)):
        cpus = _run_of(nodes[index // on_a_node], index % on_a_node, on_a_node)
        return Threads(len(cpus), "on one NUMA node", cpus)
    cpus = _run_of([cpu for node in nodes for cpu in node], index, ranks)
    return Threads(len(cpus), f"its share of {whole.count} cores", cpus)
