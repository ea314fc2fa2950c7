"""The state that a stream keeps itself: saving it as torchdata does, and copying the stream so as not to move it."""

import copy
import random
from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_distpart.runtime.copies import is_plain_object
from lightning_distpart.sources.libraries import hugging_face

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1000


def private_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy objects, containers and generators. Unlike ``deepcopy``, share the data, models, functions and files."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if hugging_face.is_hugging_face_stream(value):
        copies[id(value)] = hugging_face.private_copy(value)
        copies[id(value)].set_epoch(getattr(value, "epoch", 0))
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        copies[id(value)] = copy.deepcopy(value)
    elif type(value) in (list, dict, set, deque):
        container = copies[id(value)] = copy.copy(value)
        if type(value) in (list, dict) and len(value) <= _MOST_ITEMS:  # a longer one is data, not streams within it
            for key in value if type(value) is dict else range(len(value)):
                container[key] = private_copy(value[key], copies)
    elif is_plain_object(value):
        own = copies[id(value)] = object.__new__(type(value))
        vars(own).update({name: private_copy(part, copies) for name, part in vars(value).items()})
    return copies.get(id(value), value)


def has_own_state(value: object) -> bool:
    """Whether it follows torchdata's convention. A model that is also iterable means its weights by that."""
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, torch.nn.Module)


def own_state(holder: Any) -> tuple[Any, int] | None:
    """Return a copy of a stream's state and its number of values, unless a checkpoint could not hold it."""
    try:
        state = holder.state_dict()
        return (copy.deepcopy(state), _count_plain_values(state)) if type(state) is dict else None
    except Exception:  # then a resume reads the stream again, which gives the same samples
        return None


def _count_plain_values(value: Any) -> int:
    """Raise for what ``torch.load(weights_only=True)`` would refuse."""
    if type(value) is dict:
        return sum(map(_count_plain_values, value.items()))
    if type(value) in (list, tuple):
        return sum(map(_count_plain_values, value))
    if type(value) is torch.Tensor:
        return 1 + value.numel() // 256
    if value is None or type(value) in (bool, int, float, str):
        return 1
    raise TypeError(f"{type(value).__name__} is not a plain value")
