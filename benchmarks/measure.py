"""Timing, memory, and the rows that report them."""

import importlib.util
import multiprocessing
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

Work = Callable[[], object]
Clock = Callable[[], float]
Result = TypeVar("Result")
_ENOUGH_SECONDS = 30


@dataclass(frozen=True)
class Run:
    scale: int
    """Every case's size is multiplied by this."""
    pyg_python: str | None


class Row(NamedTuple):
    case: str
    peer: str = ""
    ours: str = ""
    theirs: str = ""
    result: str = ""
    floor: str = ""
    missed: bool = False


class Peer(NamedTuple):
    name: str
    work: Work
    floor: float | None = None
    package: str = "torch"
    gigabytes: float = 0
    part: float = 1
    """The part of the case that ``work`` does, for a peer that is too slow to wait for."""

    def obstacle(self) -> str | None:
        return "not installed" if importlib.util.find_spec(self.package) is None else lack_of_memory(self.gigabytes)


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def timed(work: Work, clock: Clock = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def fastest(*works: Work, repeats: int = 5, clock: Clock = time.perf_counter) -> list[float]:
    """Return each one's best time. They take turns, so that a busy spell of the machine hits all alike."""
    turns: list[list[float]] = []
    while len(turns) < repeats and sum(map(sum, turns)) < _ENOUGH_SECONDS:
        turns.append([timed(work, clock) for work in works])
    return list(map(min, zip(*turns, strict=True)))


def race(case: str, ours: Work, *peers: Peer, repeats: int = 5, clock: Clock = time.perf_counter) -> list[Row]:
    """Return a row for each peer."""
    obstacles = {peer.name: peer.obstacle() for peer in peers}

    def attempt(peer: Peer) -> None:
        try:
            if not obstacles[peer.name]:
                peer.work()
        except RuntimeError as error:
            obstacles[peer.name] = f"fails: {error}"

    our_time, *times = fastest(ours, *(lambda peer=peer: attempt(peer) for peer in peers), repeats=repeats, clock=clock)
    return [
        compared(case, peer.name, our_time, obstacles[peer.name] or seconds / peer.part, peer.floor)
        for peer, seconds in zip(peers, times, strict=True)
    ]


def compared(case: str, peer: str, ours: float, theirs: float | str, floor: float | None = None) -> Row:
    """``theirs`` is a time, or why there is none."""
    wanted = "" if floor is None else times(floor)
    if isinstance(theirs, str):
        return Row(case, peer, duration(ours), theirs, floor=wanted)
    speedup = theirs / ours
    return Row(case, peer, duration(ours), duration(theirs), times(speedup), wanted, speedup < (floor or 0))


def times(ratio: float) -> str:
    return f"{float(f'{ratio:.3g}'):,g}x"


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def traced_megabytes(work: Work) -> float:
    """Return the most that Python and NumPy held at once."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def megabytes(field: str, file: str = "self/status") -> float:
    lines = Path("/proc", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


def lack_of_memory(gigabytes: float) -> str | None:
    return (
        f"not run: needs about {gigabytes:.0f} GB" if gigabytes * 1e3 > megabytes("MemAvailable", "meminfo") else None
    )


def in_a_fork(work: Callable[[], Result]) -> Result:
    """Keep what the work imports, allocates and starts away from this process. It must be picklable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work).result()
