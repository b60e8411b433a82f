"""Notices a rank that has died or gone silent, and then ends them all: the others would wait for it for ever."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lab.engine.split.ray_cluster import last_line

# Silence is counted in turns, not by the clock, so that a pause of this process is not blamed on a rank.
TURN_SECONDS = 0.5
SILENT_TURNS = 16  # Ray itself takes about a minute to give up on a machine.
SILENT_TURNS_AT_START = 360  # A new process must first import torch.


class Watch:
    """A thread that asks each rank for a sign of life. `actors` has each one's handle, under its name."""

    def __init__(self, actors: dict[str, Any]) -> None:
        self._actors = actors
        self.patience = SILENT_TURNS_AT_START
        self.loss: str | None = None  # What went wrong, if anything has.
        self.when_lost: Callable[[], None] = lambda: None
        self.is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ranks", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Registered after Ray's own, so it runs before Ray has gone.

    def end(self, loss: str | None = None) -> None:
        """It does not wait, so the garbage collector may call it from any thread."""
        if not self.is_over.is_set():
            self.loss = loss
            self.is_over.set()

    def suspect(self, loss: str) -> None:
        """When one rank dies the others fail too. Allow a moment to find which it was, and then end."""
        self.is_over.wait(3 * TURN_SECONDS)
        self.end(loss)

    def close(self) -> None:
        self.end()
        self._thread.join()

    def _wait_for_a_loss(self) -> str | None:
        import ray

        unanswered: dict[Any, str] = {}
        silence = 0
        while not self.is_over.wait(TURN_SECONDS):
            if not ray.is_initialized():
                return "Ray was shut down"
            answered, _ = ray.wait(list(unanswered), num_returns=len(unanswered) or 1, timeout=0)
            for ping in answered:
                name = unanswered.pop(ping)
                try:
                    ray.get(ping)
                except ray.exceptions.RayError as error:
                    is_starting = self.patience == SILENT_TURNS_AT_START
                    return f"{name} died" + (f" ({last_line(error)[:200]})" if is_starting else "")
            silence = silence + 1 if unanswered else 0
            if silence >= self.patience:
                return f"{next(iter(unanswered.values()))} has not answered for {silence * TURN_SECONDS:g} seconds"
            unanswered = unanswered or {
                actor.ping.options(concurrency_group="watch").remote(): name
                for name, actor in self._actors.items()
            }
        return None

    def _run(self) -> None:
        import ray

        if loss := self._wait_for_a_loss():
            self.end(loss)
            self.when_lost()
        for actor in self._actors.values() if ray.is_initialized() else ():
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)
        atexit.unregister(self.close)
