"""Whether a sweep's times can be trusted, and if not, what to do about it."""

import statistics
import time
from collections.abc import Iterable, Sequence

import psutil

from lab.cpu.resources import allowed_cpus

FEWEST_ROUNDS = 3  # A median of fewer cannot set one slow step aside.
NOISY_SPREAD = 0.1  # How far from its median a typical step may be.
BUSY_CORES = 0.25  # How much of a core other programs may use.
COUNTING_ERROR = 0.05  # Seconds. The system counts a CPU's time in ticks of 10 ms.


def _seconds_of_others() -> float:
    """CPU time on our CPUs that was not ours. On a virtual machine, that includes what the host took."""
    ours = allowed_cpus()
    cpus = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in ours]
    busy = sum(getattr(times, use, 0.0) for times in cpus for use in ("user", "nice", "system", "steal"))
    return float(busy) - time.process_time()


class OtherWork:
    """Watches what other programs use, from the moment that it is made."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), _seconds_of_others()

    def cores(self) -> float:
        """How many cores they have kept busy, on average."""
        seconds = _seconds_of_others() - self._before
        return seconds / (time.perf_counter() - self._start) if seconds > COUNTING_ERROR else 0.0


def _spread(seconds: Sequence[float]) -> float:
    """Half the distance between the quartiles, over the median. Unlike a range, more rounds do not widen it."""
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return (high - low) / 2 / median


def doubts_about(timings: Iterable[Sequence[float]], rounds: int, other_cores: float) -> list[str]:
    """Sentences for the user. Each of the `timings` has the seconds of one figure's steps."""
    doubts = []
    if other_cores > BUSY_CORES:
        doubts.append(
            f"Other work kept {other_cores:.1f} cores busy, so these figures are too low. Stop it, and try again."
        )
    if rounds < FEWEST_ROUNDS:
        doubts.append(f"One slow step can spoil these figures. Run {FEWEST_ROUNDS} rounds or more.")
    elif (spread := max(map(_spread, timings), default=0)) > NOISY_SPREAD:
        doubts.append(f"Like steps differ by ±{spread:.0%}: the machine is noisy. Run more rounds.")
    return doubts
