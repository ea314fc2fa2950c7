"""The global generators while a sample is read."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Ints, derive_key, random_bits
from lightning_distpart.order.permutation import Permutation

# From one seed, torch and NumPy would draw the same numbers. The last is for `sample_seed`.
_GENERATORS = ("torch", "numpy", "random", "private")
_NUMPYS_FIELDS = ctypes.c_char * (625 * 4)  # the twister's words, and its place among them
_PYTHONS: Any = random.seed.__self__  # type: ignore[attr-defined]
_PYTHONS_FIELDS = ctypes.c_char * (random.Random.__mro__[1].__basicsize__ - object.__basicsize__)
_PYTHONS_TWISTER = _PYTHONS_FIELDS.from_address(id(_PYTHONS) + object.__basicsize__)
"""Its fields in C, which are only read."""
_seed_pythons_twister = super(random.Random, _PYTHONS).seed  # random.seed without its checks

GeneratorStates = tuple[torch.Tensor, dict[str, Any], tuple[Any, ...]]
"""Of torch's, NumPy's and Python's global generators."""


class _Reading(threading.local):
    """What each thread keeps while it reads samples: the key for `sample_seed`, and the last known states."""

    key: int | Callable[[], int] | None = None
    numpy_generator: Any = None
    numpy_twister: Any = None
    """That generator's fields in C, which are only read. None for any but the usual kind."""
    numpy_words = b""
    numpy_state: Any = None
    python_words = b""
    python_state: Any = None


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
    if (key := reading.key) is None:
        return int(torch.randint(2**32, (), device="cpu"))
    return key() if callable(key) else key


def position_seeds(
    seed: int, purpose: str, epoch: int, positions: Ints, *, key_alone: bool = False
) -> NDArray[np.uint32]:
    """Return a seed for each position and generator, of shape (*positions.shape, 4).

    The generators use only 32 bits of a seed, and hashes that short collide within an epoch. A permutation cannot.
    """
    seeds = np.zeros((*positions.shape, len(_GENERATORS)), dtype=np.uint32)
    first, last = int(positions.min()) >> 32, int(positions.max()) >> 32
    columns = (-1,) if key_alone else range(len(_GENERATORS))
    # A permutation covers 2**32 positions, so each block of that many has its own.
    for block in range(first, last + 1):
        in_block: EllipsisType | NDArray[np.bool_] = ... if first == last else positions >> 32 == block
        offsets = positions[in_block] & (2**32 - 1)
        for column in columns:
            shuffle = Permutation(2**32, derive_key(seed, f"{purpose} {_GENERATORS[column]}", epoch, block))
            seeds[..., column][in_block] = shuffle(offsets.ravel()).reshape(offsets.shape)
    return seeds


def stream_seeds(key: int | Bits, ids: Ints) -> NDArray[np.uint32]:
    """Return seeds of shape (len(ids), 4), quickly even for one batch. Ids that share their high half never collide."""
    keys = random_bits(key, (ids[:, None] >> 32) * len(_GENERATORS) + np.arange(len(_GENERATORS), dtype=np.int64))
    seeds = ids[:, None].astype(np.uint32)
    for half in (keys, keys >> np.uint64(32)):  # each line is a bijection of 32 bits
        seeds = (seeds ^ half.astype(np.uint32)) * np.uint32(0x7FEB352D)
        seeds ^= seeds >> np.uint32(15)
    return seeds


def seeds_from_key(key: int) -> list[int]:
    return [derive_key(key, name) % 2**32 for name in _GENERATORS]


def seed_generators(seeds: Sequence[int]) -> None:
    # Not torch.manual_seed, which is twenty times slower and reseeds CUDA too.
    torch.default_generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    _seed_pythons_twister(seeds[2])
    _PYTHONS.gauss_next = None
    reading.key = seeds[3]


def _seed_pythons(seed: int) -> None:
    _seed_pythons_twister(seed)
    _PYTHONS.gauss_next = None


SEEDERS: tuple[Callable[[int], object], ...] = (torch.default_generator.manual_seed, np.random.seed, _seed_pythons)
"""For each global generator, in the order of a sample's seeds."""


_STATE_SETTERS: tuple[Callable[[Any], object], ...] = (
    torch.default_generator.set_state,
    np.random.set_state,
    random.setstate,
)


def is_global_generator(value: object) -> bool:
    return value is _PYTHONS or value is np.random.mtrand._rand


def set_sample_key(key: int | None) -> None:
    """Set what `sample_seed` returns in this thread. With None it draws from torch's global generator."""
    reading.key = key


@contextmanager
def sample_key_preserved() -> Iterator[None]:
    """Put this thread's key for `sample_seed` back as it was."""
    key = reading.key
    try:
        yield
    finally:
        reading.key = key


def set_key_alone(seeds: Sequence[int]) -> None:
    reading.key = seeds[3]


def generator_states() -> GeneratorStates:
    return torch.default_generator.get_state(), _numpy_state(), _python_state()


def _python_state() -> tuple[Any, ...]:
    """It is 625 ints, which are slow to make and to compare, so an unchanged one is not asked for again."""
    words, state = _PYTHONS_TWISTER.raw, reading.python_state
    if words != reading.python_words or state[-1] != _PYTHONS.gauss_next:
        state = random.getstate()
        reading.python_words, reading.python_state = words, state
    return state  # type: ignore[no-any-return]


def _numpy_words() -> bytes | None:
    """Return None for any bit generator but the usual one."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if generator is not reading.numpy_generator:
        is_usual = type(generator) is np.random.MT19937
        reading.numpy_twister = _NUMPYS_FIELDS.from_address(generator.ctypes.state_address) if is_usual else None
        reading.numpy_generator = generator
    return None if (twister := reading.numpy_twister) is None else twister.raw


def _numpy_state() -> dict[str, Any]:
    """NumPy takes longer to give its state than to be seeded five times, so an unchanged one is not asked for again."""
    if (words := _numpy_words()) is None:
        return np.random.get_state(legacy=False)
    state = reading.numpy_state
    # A spare normal draw can be used up without a change in the words.
    if words != reading.numpy_words or state["has_gauss"]:
        state = np.random.get_state(legacy=False)
        state["state"]["key"] = state["state"]["key"].tolist()  # NumPy reads a list several times faster than an array
        reading.numpy_words, reading.numpy_state = words, state
    return state


def generators_unused_since(states: GeneratorStates) -> bool:
    return not _changed_since(states)


def _changed_since(states: GeneratorStates) -> set[int]:
    """Return the numbers of those generators, as in `SEEDERS`."""
    now = generator_states()
    # NumPy's other bit generators may hold arrays, which cannot be compared so. They count as used.
    is_numpy_alike = now[1] is states[1] or (now[1]["bit_generator"] == "MT19937" and now[1] == states[1])
    is_python_alike = now[2] is states[2] or now[2] == states[2]
    alike = _bytes_of(now[0]) == _bytes_of(states[0]), is_numpy_alike, is_python_alike
    return set() if all(alike) else {number for number in range(3) if not alike[number]}


def _bytes_of(state: torch.Tensor) -> bytes:
    """``torch.equal`` and ``numpy`` go through the dispatcher, whose code a training step has pushed out of cache."""
    return ctypes.string_at(state.data_ptr(), state.numel())


def restore_changed(states: GeneratorStates) -> set[int]:
    """Put back the generators that have been used since, and return their numbers."""
    changed = _changed_since(states)
    for number in changed:
        _STATE_SETTERS[number](states[number])
    return changed


def set_generator_states(states: GeneratorStates) -> None:
    torch.default_generator.set_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
    # A stream swaps its states with the model's at each step, and would otherwise have both asked for each time.
    reading.python_words, reading.python_state = _PYTHONS_TWISTER.raw, states[2]
    if (words := _numpy_words()) is not None:
        reading.numpy_words, reading.numpy_state = words, states[1]


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Put the CPU's three global generators back as they were."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)
