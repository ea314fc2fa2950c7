"""Copying a user's stream, so that reading the copy leaves the original where it is."""

import copy
import inspect
import random
from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_distpart.sources.libraries import hugging_face

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1000
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into Python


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


def is_plain_object(value: object) -> bool:
    """Whether its ``__dict__`` is all there is to it, and it is no part of the run."""
    kind = type(value)
    if not hasattr(value, "__dict__") or inspect.isroutine(value) or hasattr(kind, "__del__"):
        return False
    if isinstance(value, torch.nn.Module) or hasattr(kind, "train_dataloader"):
        return False
    is_python_class = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
    return is_python_class and kind.__new__ is object.__new__
