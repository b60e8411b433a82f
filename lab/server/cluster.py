"""Several engines behind one endpoint, on Ray Serve: on this machine, or on the cluster in RAY_ADDRESS."""

import logging
import math
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lab.engine.options import Options
from lab.engine.split.placement import find_seats
from lab.engine.split.ray_cluster import (
    CPU_WAIT_SECONDS,
    connect,
    cpus_by_node,
    free_cpus_by_node,
    free_memory_by_node,
    name_for_other_processes,
)
from lab.errors import LabError
from lab.kernels.loader import build_fastest
from lab.models.architectures import architecture_of
from lab.models.checkpoint import Checkpoint
from lab.server.gate import Gate
from lab.server.replica import Replica
from lab.server.run import Server
from lab.server.settings import Settings

logger = logging.getLogger(__name__)
_STARTED_BY_LAB = "lab-started-serve"  # A key in the cluster's own store.


@contextmanager
def _connected() -> Iterator[None]:
    connect()
    import ray

    try:
        yield
    finally:
        ray.shutdown()


def _check_cpus_are_free(count: int, each: float, neighbours: int) -> None:
    """Serve would wait for ever for CPUs that another actor holds."""
    deadline = time.monotonic() + CPU_WAIT_SECONDS
    while each:
        free = free_cpus_by_node().values()
        places = sum(min(neighbours, math.floor(round(cpus / each, 6))) for cpus in free)
        if places >= count:
            return
        if time.monotonic() > deadline:
            raise LabError(
                f"Ray has free CPUs for {places} of {count} replicas, at {each:g} each: other actors or tasks "
                "hold the rest. Stop those (`ray status` shows what is held), or add a node."
            )
        time.sleep(0.5)


def _controller_id() -> bytes:
    """Which run of Serve the cluster has. Empty if it has none."""
    import ray

    try:
        return bytes(ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")._actor_id.binary())
    except ValueError:
        return b""


@contextmanager
def _serve_running(is_shared: bool) -> Iterator[None]:
    """Serve has one proxy setting for a whole cluster, which is fixed when it starts.

    One that is running is left alone. Otherwise we start it without a proxy, which would take a port
    on every node, and the last `lab serve` to leave stops it, unless others have come to use it.
    """
    from ray import serve
    from ray.experimental import internal_kv as store

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if not _controller_id():
        serve.start(proxy_location="Disabled")
        store._internal_kv_put(_STARTED_BY_LAB, _controller_id())
    try:
        yield
    finally:
        # A private Ray is about to end, and its Serve with it.
        is_ours = is_shared and store._internal_kv_get(_STARTED_BY_LAB) == _controller_id()
        if is_ours and not serve.status().applications:
            serve.shutdown()


@contextmanager
def _deployed(model: str, options: Options, settings: Settings, count: int) -> Iterator[Any]:
    from ray import serve

    cpus = cpus_by_node()
    if not cpus:
        raise LabError("No node of this Ray cluster has a CPU to give. Add one with `ray start`.")
    neighbours = math.ceil(count / len(cpus))
    share = min(cpus.values()) / neighbours
    reserved = math.floor(share) or math.floor(share * 100) / 100
    seats = None
    if options.is_split:  # All at once, or each replica would choose the same cores. Its ranks hold the CPUs.
        seats = find_seats(Checkpoint(model, options.trust_remote_code, options.revision), options, count)
        reserved = 0
    _check_cpus_are_free(count, reserved, neighbours)
    free_by_node = free_memory_by_node(list(cpus))
    limits = settings.limits
    deployment = serve.deployment(
        name="replica",
        num_replicas=count,
        max_replicas_per_node=neighbours,
        ray_actor_options={"num_cpus": reserved},
        max_ongoing_requests=2 * limits.queued_answers,  # So that the replica's own limit speaks first.
        max_queued_requests=limits.queued_answers,
        max_constructor_retry_count=count,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=limits.drain_seconds,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )(Replica)
    shared = {name: os.environ[name] for name in ["VLLM_CPU_KVCACHE_SPACE"] if name in os.environ}
    application = deployment.bind(
        model, options, replace(settings, api_key=None), neighbours, shared, free_by_node, seats
    )
    name = f"lab-{uuid.uuid4().hex[:8]}"
    logger.info("Starting %d replicas, as the Ray Serve application %s", count, name)
    try:
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            status = serve.status().applications.get(name)
            said = "\n".join(state.message for state in status.deployments.values()) if status else ""
            causes = re.findall(r"^[\w.]*Error: (.+)$", said, re.MULTILINE) or [str(error).strip()]
            raise LabError(f"A replica could not start: {causes[-1]}") from None
        yield handle
    finally:
        serve.delete(name)


def serve_replicas(
    model: str, options: Options, settings: Settings, listener: socket.socket, count: int
) -> None:
    address = os.environ.get("RAY_ADDRESS")
    model = name_for_other_processes(model)
    if not address:  # Fail, download and build once, and where the user can see it.
        architecture_of(checkpoint := Checkpoint(model, options.trust_remote_code))
        checkpoint.fetch()
        build_fastest()

    with (
        _connected(),
        _serve_running(bool(address)),
        _deployed(model, options, settings, count) as handle,
    ):
        from lab.server.relay import Relay

        for name, lines in handle.broadcast("describe").results():
            for line in lines:
                logger.info("replica %s: %s", name, line)
        Server(Gate(Relay(handle), settings.api_key, settings.limits.body_mib), listener, settings).run()
