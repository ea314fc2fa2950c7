"""Seeding, saving and restoring one generator of the user's.

That is a generator of NumPy, torch or ``random``, or a transform of Albumentations 2 or MONAI, which holds its own.
`own_generators` finds them, and gives each a seed.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.data.foreign import is_from
from lightning_distpart.order.keys import derive_key

_HELD_BY_TRANSFORMS = ("R", "random_generator", "py_random")


def is_transform(value: object) -> bool:
    """Releases of Albumentations that lack this method draw from the global generators."""
    return hasattr(type(value), "set_random_state") and (
        is_from(value, "monai", "Randomizable") or is_from(value, "albumentations", "BaseCompose", "BasicTransform")
    )


def set_seed(owner: Any, seed: int, *, tied: bool = False) -> None:
    """``tied`` says that another transform gets this seed too, and must stay in step."""
    if isinstance(owner, torch.Generator):
        owner.manual_seed(seed >> 1)
    elif isinstance(owner, random.Random):
        owner.seed(seed)
    elif isinstance(owner, np.random.Generator):
        owner.bit_generator.state = type(owner.bit_generator)(seed).state
    elif isinstance(owner, np.random.RandomState):
        _seed_random_state(owner, seed)
    elif is_from(owner, "monai"):
        owner.set_random_state(seed=seed % 2**32)
    elif tied:
        # Equal seeds keep two pipelines' flips in step even if only one of them adds noise first. So each member
        # needs generators of its own, and finds its twin by class and not by position.
        met: Counter[str] = Counter()
        for member in _members(owner):
            met[name := type(member).__name__] += 1
            set_seed(member, derive_key(seed, name, met[name]))
    else:
        # Not set_random_seed, which gives all members of a pipeline the same draws.
        owner.set_random_state(np.random.default_rng(seed), random.Random(seed))


def get_state(owner: Any) -> Any:
    """A transform's state is its generators themselves, which seeding replaces."""
    if isinstance(owner, torch.Generator):
        return owner.get_state()
    if isinstance(owner, random.Random):
        return owner.getstate()
    if isinstance(owner, np.random.Generator):
        return owner.bit_generator.state
    if isinstance(owner, np.random.RandomState):
        return owner.get_state(legacy=False)
    return {name: getattr(owner, name) for name in _HELD_BY_TRANSFORMS if hasattr(owner, name)}


def set_state(owner: Any, state: Any) -> None:
    if isinstance(owner, torch.Generator | np.random.RandomState):
        owner.set_state(state)
    elif isinstance(owner, random.Random):
        owner.setstate(state)
    elif isinstance(owner, np.random.Generator):
        owner.bit_generator.state = state
    else:  # by attribute, because the libraries' methods would seed the members again
        vars(owner).update(state)


def generator_of(owner: Any) -> Any:
    if not is_transform(owner):
        return owner
    return getattr(owner, "R" if is_from(owner, "monai") else "random_generator", None)


def seed_signature(owner: Any) -> Hashable:
    """Return what those that were given equal seeds have in common."""
    if not is_transform(owner):  # all of the state, since jumped() and its kin give other streams from one seed
        return fingerprint(get_state(owner))
    if (generator := generator_of(owner)) is None:
        return id(owner)
    state = get_state(generator)["state"]
    # One pipeline may be a few draws ahead. PCG64's increment never changes, and the Twister's words seldom do.
    lasting = state.get("inc", state.get("key", state.get("state")))
    # A dataset whose seed happens to be its transform's is not tied to it.
    return callable(owner), lasting.tobytes() if isinstance(lasting, np.ndarray) else lasting


def _seed_random_state(generator: np.random.RandomState, seed: int) -> None:
    try:
        generator.seed(seed % 2**32)
    except TypeError:  # it is built on another bit generator than the Mersenne Twister
        generator.set_state(type(generator._bit_generator)(seed).state)  # type: ignore[arg-type]


def _members(transform: Any) -> Iterator[Any]:
    """Yield an Albumentations transform, and then those within it."""
    yield transform
    for member in filter(is_transform, getattr(transform, "transforms", ())):
        yield from _members(member)
