"""The random generators that a dataset and its transforms own."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lightning_distpart.runtime.reachable import reachable

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


def owned_generators(dataset: object) -> list[Generator]:
    """Return the generators that the dataset holds, other than the global ones."""
    parts = list(reachable(dataset, is_leaf=_is_generator))
    # A MONAI transform uses its class's generator until it is given one.
    classes = {base for part in parts for base in type(part).__mro__}
    parts += [value for kind in classes for value in vars(kind).values()]
    methods: tuple[Any, ...] = (random.seed, np.random.rand)
    global_ones = {id(torch.default_generator), *(id(method.__self__) for method in methods)}
    found: dict[int, Any] = {id(part): part for part in parts if _is_generator(part)}
    return [generator for address, generator in found.items() if address not in global_ones]


def seed_all(generators: Iterable[Generator], seed: int) -> None:
    """Give all the same seed, so that the order in which they were found does not matter."""
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            name = generator.get_state(legacy=False)["bit_generator"]
            seeded = np.random.RandomState(getattr(np.random, name)(seed))
            generator.set_state(seeded.get_state(legacy=False))


def _is_generator(value: object) -> bool:
    # By its type, since isinstance would ask a lazy proxy for its __class__.
    return issubclass(type(value), Generator) and not issubclass(type(value), random.SystemRandom)
