"""The executor of a split model: it starts the ranks, hands each step to all of them, and joins their logits.

That is one call through Ray to each rank for a whole step. Within it, the ranks talk to each other directly.
"""

import logging
import pickle
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from lab.engine.config import Config
from lab.engine.sampler import Logits
from lab.engine.split.placement import Seat
from lab.engine.split.ray_cluster import last_line, name_for_other_processes, on_node
from lab.engine.split.watch import SILENT_TURNS, THREADS, TURN_SECONDS, Watch
from lab.errors import LabError, RankError
from lab.models.checkpoint import Checkpoint
from lab.models.model import Chunk

logger = logging.getLogger(__name__)
Step = Future[list[Any]]  # One that has begun: Ray's promise of each rank's result.


class Ranks:
    """`reports` says what each rank holds."""

    def __init__(self, checkpoint: Checkpoint, config: Config, seats: list[Seat]) -> None:
        import ray

        from lab.engine.split.rank import Rank, Report

        if seats[0].node.is_private:
            checkpoint.fetch()  # Once, and where the user can see it.
        self.stages = seats[0].part.stages
        actor: Any = ray.remote(concurrency_groups=THREADS)(Rank)  # type: ignore[call-overload]
        self._actors = [
            actor.options(num_cpus=seat.reserved_cpus, scheduling_strategy=on_node(seat.node.id)).remote()
            for seat in seats
        ]
        self._watch = Watch(seats, self._actors)
        weakref.finalize(self, self._watch.end)
        # Ctrl-C reaches only the main thread. If it came between two ranks' calls, one would wait for ever.
        self._sender = ThreadPoolExecutor(1, "steps")
        try:
            self._link(seats)
            model = name_for_other_processes(checkpoint.name)
            where = model, checkpoint.trust_remote_code, checkpoint.revision
            self.reports: list[Report] = self._results([a.load.remote(*where, config) for a in self._actors])
        except BaseException:
            self.close()
            raise
        self._watch.patience = SILENT_TURNS
        for report in self.reports:
            logger.info(report)
        if seats[0].neighbours > seats[0].node.cpus:
            logger.warning("There are more ranks than cores, so this split is slower than no split.")

    def _link(self, seats: list[Seat]) -> None:
        from lab.engine.split.links import rooms_of

        actors, rooms = self._actors, rooms_of(seats)
        self._results([actor.take_seat.remote(seats, place) for place, actor in enumerate(actors)])
        for room in rooms if seats[0].part.ranks > 1 else ():
            owner = actors[room[0]]
            (path,) = self._results([owner.create_mailbox.remote(len(room))])
            self._results([actors[place].open_mailbox.remote(path) for place in room])
            self._results([owner.unlink_mailbox.remote()])  # So that not even kill -9 leaves it behind.
        if len(rooms) > 1:
            (directory,) = self._results([actors[0].open_directory.remote()])
            self._results([actor.connect.remote(directory) for actor in actors])

    def _results(self, promises: list[Any]) -> list[Any]:
        import ray

        while True:
            self.check()
            try:
                return list(ray.get(promises, timeout=TURN_SECONDS))
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, LabError) and not isinstance(error.cause, RankError):
                    self.close()
                    raise error.cause from None  # A bad file, say. It has its own advice.
                self._watch.suspect(f"a rank failed: {last_line(error)}")
            except ray.exceptions.RayError as error:
                self._watch.suspect(f"a rank is out of reach: {last_line(error)}")

    def check(self) -> None:
        """Raise if the ranks are gone."""
        if self._watch.loss:
            raise RankError(
                f"The split model has stopped: {self._watch.loss}. "
                "Check that machine's memory and network, and load the model again."
            )
        if self._watch.is_over.is_set():
            raise RankError("The split model was closed. Load it again.")

    def when_lost(self, action: Callable[[], None]) -> None:
        """Have another thread call `action` if a rank is lost."""
        self._watch.when_lost = action

    def begin(self, chunks: Sequence[Chunk]) -> Step:
        """Steps go through each stage in the order in which they began."""
        self.check()
        pickled = pickle.dumps(list(chunks))  # Now, before the engine changes any blocks.
        actors = self._actors
        return self._sender.submit(lambda: [actor.step.remote(pickled) for actor in actors])

    def finish(self, step: Step) -> Logits:
        """Each rank of the last stage has the logits of its own part of the vocabulary."""
        return np.hstack([logits for logits in self._results(step.result()) if logits is not None])

    def execute(self, chunks: Sequence[Chunk]) -> Logits:
        return self.finish(self.begin(chunks))

    def close(self) -> None:
        self._sender.shutdown()
        self._watch.close()
