"""Telling whether a read reseeds a global generator. It goes by their states, however they were imported."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from lightning_distpart.seeding.generators import (
    generators_preserved,
    seed_generators,
    seeds_from_key,
    set_sample_key,
)

Value = TypeVar("Value")
Twister = tuple[int, ...]
"""A Mersenne Twister's 624 words, and its place among them."""

_PLACE_OF_SEED = {"NumPy": 1, "random": 2}
_BYTES_SEARCHED = (2**16, 2**26)  # most reads draw little, so a short search comes first


@dataclass(frozen=True)
class Read(Generic[Value]):
    """What a read gave, and the states of Python's and NumPy's global generators before and after it."""

    value: Value
    before: dict[str, Twister]
    after: dict[str, Twister]
    reseeded: list[str]
    """Of torch's generators, which remember their seed."""


def read_from_seed(read: Callable[[], Value], seed: int, *, key: int | None = None, vary: str = "") -> Read[Value]:
    """Call ``read`` with the global generators seeded, and put them back. ``vary`` names one to seed otherwise."""
    seeds = seeds_from_key(seed)
    if vary:
        seeds[_PLACE_OF_SEED[vary]] ^= 1
    reseeded: list[str] = []
    with generators_preserved(), _cuda_watched(seeds[0], reseeded):
        seed_generators(seeds)
        set_sample_key(key)
        before = _twisters()
        value = read()
        if torch.initial_seed() != seeds[0]:
            reseeded.append("torch")
        return Read(value, before, _twisters(), reseeded)


def reseeded_generators(
    first: Read[Value], again: Read[Value], read_varying: Callable[[str], Read[Value]]
) -> list[str]:
    """Judge two reads from the same seeds, and where needed a third with one generator's seed changed."""
    names = list(first.reseeded)
    for name, state in first.after.items():
        if state == first.before[name]:
            continue
        # Reseeded from entropy, a generator ends differently in equal reads, and in a state that no draws lead to.
        # Reseeded with a constant, it ends the same whatever seed it began with.
        jumps = state != again.after.get(name) and not _leads_to(first.before[name], state)
        if jumps or state == read_varying(name).after.get(name):
            names.append(name)
    return names


def _twisters() -> dict[str, Twister]:
    states = {"random": random.getstate()[1]}
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        states["NumPy"] = (*state["state"]["key"].tolist(), state["state"]["pos"])
    return states


def _leads_to(start: Twister, end: Twister) -> bool:
    """Whether drawing numbers takes a generator from one state to the other."""
    return any(_next_bytes(end, 8) in _next_bytes(start, size) for size in _BYTES_SEARCHED)


def _next_bytes(state: Twister, size: int) -> bytes:
    generator = random.Random()
    generator.setstate((generator.VERSION, state, None))
    return generator.randbytes(size)


@contextmanager
def _cuda_watched(seed: int, reseeded: list[str]) -> Iterator[None]:
    """Note a reseeding of CUDA and undo it, without ever starting CUDA."""
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    # Until CUDA starts, torch keeps the latest seeding calls for later, each with its stack.
    postponed = getattr(getattr(torch.cuda, "_lazy_seed_tracker", None), "__dict__", {})
    earlier = dict(postponed)
    try:
        yield
        calls = [call for call in postponed.get("call_order", ()) if call and call not in earlier["call_order"]]
        # torch.manual_seed passes the seed on. That is judged on the CPU, where fork_rng may have undone it.
        direct = [stack for _, stack in calls if os.path.join("torch", "random.py") not in "".join(stack[-4:])]
        if direct or any(generator.initial_seed() != seed for generator in generators):
            reseeded.append("CUDA")
    finally:
        postponed.update(earlier)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
