"""Lesson 16's pictures: counters on cache lines, and the serial part of a step as cores are added."""

from collections import Counter
from collections.abc import Mapping, Sequence

from IPython.display import Image
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from lab.course.cells.parallel import LINE_BYTES
from lab.course.display.style import COLOURS, GREY, TINTS, image, panels
from lab.errors import InputError

COUNTER_BYTES, MOST_LINES = 8, 32


def cache_lines(offsets: Sequence[int]) -> Image:
    """A row for each cache line, with each thread's counter where it lies. An offset is in bytes."""
    last = MOST_LINES * LINE_BYTES - COUNTER_BYTES
    if not all(0 <= offset <= last for offset in offsets):
        raise InputError(f"The picture has room for {MOST_LINES} cache lines. Give offsets from 0 to {last}.")
    owners = Counter(offset // LINE_BYTES for offset in offsets)
    lines = range(max(4, max(owners, default=0) + 1))
    figure, (axis,) = panels(1, height=0.8 + 0.4 * len(lines))
    figure.set_figwidth(8.5)
    for line in lines:
        axis.add_patch(Rectangle((0, line - 0.4), LINE_BYTES, 0.8, fill=False, edgecolor=GREY))
        if owners[line]:
            note = f"{owners[line]} threads write here" if owners[line] > 1 else "one thread's own"
            axis.text(LINE_BYTES + 1, line, note, va="center", fontsize=9)
    for thread, offset in enumerate(offsets):
        line, byte = divmod(offset, LINE_BYTES)
        colour = TINTS[1] if owners[line] > 1 else TINTS[0]
        axis.add_patch(Rectangle((byte, line - 0.4), COUNTER_BYTES, 0.8, facecolor=colour, edgecolor="black"))
        axis.text(byte + COUNTER_BYTES / 2, line, f"thread {thread}", ha="center", va="center", fontsize=9)
    axis.set(xlim=(-0.5, LINE_BYTES + 18), ylim=(len(lines) - 0.5, -0.5), xlabel="bytes", frame_on=False)
    axis.set_xticks(range(0, LINE_BYTES + 1, COUNTER_BYTES))
    axis.set_yticks(lines, [f"cache line {line}" for line in lines])
    axis.tick_params(axis="y", length=0)
    said = (f"thread {thread} on line {offset // LINE_BYTES}" for thread, offset in enumerate(offsets))
    return image(figure, f"Counters on cache lines: {', '.join(said)}.")


def amdahl_bars(steps: Mapping[str, tuple[float, float]], cores: Sequence[int] = (1, 4, 16, 64)) -> Image:
    """What fills a step on each number of cores. A step is its serial and its shared seconds on one core."""
    figure, axes = panels(len(steps), height=1.5 + 0.4 * len(cores))
    figure.set_figwidth(10)
    names, said = [f"{count} cores" if count > 1 else "1 core" for count in cores], []
    for axis, (title, (serial, shared)) in zip(axes, steps.items(), strict=True):
        seconds = [serial + shared / count for count in cores]
        shares = [serial / whole for whole in seconds]
        axis.barh(names, shares, color=COLOURS[1], hatch="//", label="serial: one core works, the rest wait")
        rest = axis.barh(
            names, [1 - share for share in shares], left=shares, color=COLOURS[0], label="shared by all cores"
        )
        labels = [f"{whole * 1e3:.1f} ms, {(serial + shared) / whole:.1f}x" for whole in seconds]
        axis.bar_label(rest, labels, padding=4, fontsize=9)
        axis.set(title=title, xlim=(0, 1.42), xticks=[0, 0.5, 1], xlabel="share of the step")
        axis.xaxis.set_major_formatter(PercentFormatter(1))
        axis.spines["bottom"].set_bounds(0, 1)
        axis.invert_yaxis()
        said.append(f"{title}: on {names[-1]}, {shares[-1]:.0%} of the step is serial; {labels[-1]}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return image(figure, f"Amdahl's law. {'. '.join(said)}.")
