"""Recognising a dataset whose ``__getitem__`` only indexes its own tensors, arrays and lists.

Such a dataset cannot draw, and seeding a sample takes several times as long as reading it, so `workers.fetch` does not
seed it. Anything that is not recognised is seeded, which is always right.
"""

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType

import numpy as np
import torch

from lightning_distpart.seeding.generators import generator_states, generators_unused_since

# Exactly these types, because a subclass may run any code when it is indexed.
_CONTAINERS = (torch.Tensor, np.ndarray, np.memmap, list, tuple, dict, range)
# Any run of `self.name[variable]`, local variables, constants, and tuples, lists and dicts of those, but no call.
_ONLY_INDEXING = re.compile(
    "((self LOAD_ATTR LOAD_FAST BINARY_SUBSCR|LOAD_FAST|STORE_FAST|LOAD_CONST|RESUME|RETURN_VALUE"
    "|BUILD_(TUPLE|LIST|MAP|CONST_KEY_MAP)) )*"
)


def only_indexes(dataset: object) -> bool:
    """Whether ``dataset[index]`` is like ``return self.rows[index], self.labels[index]``, on plain containers.

    Ask before each batch, because the user may assign something else to an attribute.
    """
    method = getattr(type(dataset), "__getitem__", None)
    if type(method) is not FunctionType or not _is_only_indexing(method.__code__):
        return False
    attributes = getattr(dataset, "__dict__", {})
    return all(type(attributes.get(name)) in _CONTAINERS for name in method.__code__.co_names)


@lru_cache
def _is_only_indexing(code: CodeType) -> bool:
    instructions = ""
    for instruction in dis.get_instructions(code):
        is_self = "FAST" in instruction.opname and instruction.arg == 0
        instructions += "self " if is_self else f"{instruction.opname} "
    return _ONLY_INDEXING.fullmatch(instructions) is not None


@contextmanager
def refusing_draws(dataset: object) -> Iterator[None]:
    """Raise if a global generator is used in the block, as it could be by a ``__getattribute__`` of the dataset's."""
    states = generator_states()
    yield
    if not generators_unused_since(states):
        raise RuntimeError(
            f"{type(dataset).__name__} seems only to index its attributes, so its samples were not seeded, but a "
            "global generator was used while they were read. Pass seed_samples=True."
        )
