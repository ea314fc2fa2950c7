"""Seeding, saving and restoring the global generators of torch, NumPy and ``random``.

Each sample has four seeds: one for each of those generators, and the key that `sample_seed` returns. `own_generators`
derives the seeds of a dataset's own generators from that key.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Ints, derive_key, int_range, random_bits
from lightning_distpart.order.permutation import Permutation

# From one seed, torch and NumPy would draw the same numbers. The last is for `sample_seed`.
_GENERATORS = ("torch", "numpy", "random", "private")
PYTHONS_GENERATOR: Any = random.seed.__self__  # type: ignore[attr-defined]
# What random.seed calls for an int. Its checks of the argument would add a tenth to the seeding of a sample.
_seed_pythons_twister = super(random.Random, PYTHONS_GENERATOR).seed


class GeneratorStates(NamedTuple):
    """The states of the CPU's three global generators."""

    torch: torch.Tensor
    numpy: dict[str, Any]
    python: tuple[Any, ...]


class _Reading(threading.local):
    """Each thread has its own key for `sample_seed`, which is None outside a read."""

    key: int | None = None


reading = _Reading()


def sample_seed() -> int:
    """Return a seed for the sample that is being read, to give to a generator of your own.

    The global generators, and those that your dataset holds, are already seeded for each sample. Call this in
    ``__getitem__`` or a ``transform`` to make a new generator there, or to seed one of another library.

    In a `PartitionedLoader` or a `PartitionedDataModule`, the result depends only on the seed, the epoch and the
    sample's position. So it is the same with any ranks and workers, and after a resume. Anywhere else it is a draw from
    torch's global generator, so the same dataset works in an ordinary DataLoader.

    Returns:
        An int of at least 0 and below ``2**32``.

    Examples:
        >>> import numpy as np
        >>> from lightning_distpart import PartitionedLoader, sample_seed
        >>> class Jittered:
        ...     def __len__(self):
        ...         return 8
        ...     def __getitem__(self, index):
        ...         return index + np.random.default_rng(sample_seed()).normal()
        >>> first, again = (next(iter(PartitionedLoader(Jittered(), batch_size=8))) for _ in range(2))
        >>> first.equal(again)
        True
    """
    if reading.key is None:
        return int(torch.randint(2**32, (), device="cpu"))
    return reading.key


def position_seeds(seed: int, purpose: str, epoch: int, positions: Ints) -> NDArray[np.uint32]:
    """Return a seed for each position and generator, of shape (*positions.shape, 4).

    The generators use only 32 bits of a seed, and hashes that short collide within an epoch. A permutation cannot.
    """
    seeds = np.zeros((*positions.shape, len(_GENERATORS)), dtype=np.uint32)
    # A permutation covers 2**32 positions, so each block of that many has its own.
    blocks = positions >> 32
    for block in range(blocks.min(), blocks.max() + 1):
        in_block = blocks == block
        offsets = positions[in_block] & (2**32 - 1)
        for column, name in enumerate(_GENERATORS):
            shuffle = Permutation(2**32, derive_key(seed, f"{purpose} {name}", epoch, block))
            seeds[in_block, column] = shuffle(offsets)
    return seeds


def stream_seeds(key: int | Bits, ids: Ints) -> NDArray[np.uint32]:
    """Return seeds of shape (len(ids), 4), quickly even for one batch. Ids that share their high half never collide."""
    keys = random_bits(key, (ids[:, None] >> 32) * len(_GENERATORS) + int_range(len(_GENERATORS)))
    seeds = ids[:, None].astype(np.uint32)
    for half in (keys, keys >> np.uint64(32)):  # each line is a bijection of 32 bits
        seeds = (seeds ^ half.astype(np.uint32)) * np.uint32(0x7FEB352D)
        seeds ^= seeds >> np.uint32(15)
    return seeds


def seeds_from_key(key: int) -> list[int]:
    """Return the four seeds for something other than a sample, such as a call of ``collate_fn`` or a stream's pass."""
    return [derive_key(key, name) % 2**32 for name in _GENERATORS]


def seed_generators(seeds: Sequence[int]) -> None:
    """Seed the three global generators, and set the key for `sample_seed`."""
    # Not torch.manual_seed, which is twenty times slower and reseeds CUDA too.
    torch.default_generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    _seed_pythons_twister(seeds[2])
    PYTHONS_GENERATOR.gauss_next = None
    reading.key = seeds[3]


def seed_accelerator(device: torch.device, key: int) -> bool:
    """Seed the current device of this kind, unless it is the CPU. Return False if that cannot be done."""
    if device.type == "cpu":
        return True
    if (manual_seed := getattr(getattr(torch, device.type, None), "manual_seed", None)) is not None:
        manual_seed(key >> 1)
    return manual_seed is not None


def accelerator_state(device: torch.device) -> torch.Tensor | None:
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module.get_rng_state(device) if hasattr(module, "get_rng_state") else None  # type: ignore[union-attr]


def set_sample_key(key: int | None) -> None:
    """Set what `sample_seed` returns in this thread. With None it draws from torch's global generator."""
    reading.key = key


def call_with_key(function: Callable[[Any], Any], argument: Any, seeds: Sequence[int]) -> Any:
    """Call the function with `sample_seed` set and no generator seeded, as ``seed_samples=False`` asks."""
    reading.key = seeds[3]
    return function(argument)


def generator_states() -> GeneratorStates:
    """Return the global generators' states. That takes as long as seeding ten samples, so do it once for a batch."""
    numpy_state = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # NumPy loads a list fifteen times faster than an array
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    return GeneratorStates(torch.default_generator.get_state(), numpy_state, random.getstate())


def set_generator_states(states: GeneratorStates) -> None:
    torch.default_generator.set_state(states.torch)
    np.random.set_state(states.numpy)
    random.setstate(states.python)


def generators_unused_since(states: GeneratorStates) -> bool:
    """Whether all three global generators are still in these states."""
    now = generator_states()
    # NumPy's state may hold arrays, which == cannot compare.
    return now.torch.equal(states.torch) and now.python == states.python and repr(now.numpy) == repr(states.numpy)


@contextmanager
def sample_key_preserved() -> Iterator[None]:
    """Put this thread's key for `sample_seed` back as it was."""
    key = reading.key
    try:
        yield
    finally:
        reading.key = key


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Put the CPU's three global generators back as they were, and the key for `sample_seed` too."""
    states = generator_states()
    try:
        with sample_key_preserved():
            yield
    finally:
        set_generator_states(states)
