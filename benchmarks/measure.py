"""Timing, memory, and the rows that report them."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

Work = Callable[[], object]


class Row(NamedTuple):
    case: str
    ours: str
    peer: str
    result: str


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def fastest(*works: Work, repeats: int = 3) -> list[float]:
    """Return each one's best time. They take turns, so that a busy spell of the machine hits all alike."""
    best = [float("inf")] * len(works)
    for _ in range(repeats):
        for place, work in enumerate(works):
            start = time.perf_counter()
            work()
            best[place] = min(best[place], time.perf_counter() - start)
    return best


def peak_megabytes(work: Work) -> float:
    """Return the most that Python and NumPy held at once."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def race(case: str, ours: Work, peer_name: str, peer: Work, *, repeats: int = 3) -> Row:
    our_time, peer_time = fastest(ours, peer, repeats=repeats)
    return Row(case, duration(our_time), f"{peer_name}: {duration(peer_time)}", f"{peer_time / our_time:.3g}x")
