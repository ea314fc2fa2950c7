"""Copies of samples and batches: to hold while their stream reads on, and to send to another process."""

import copy
import dataclasses
import inspect
import pickle
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lightning_distpart.data.fingerprint import is_image
from lightning_distpart.errors import StreamError

Copied = TypeVar("Copied")
_IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None)})
_DEEPEST = 8
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into Python


def detached(value: Any, depth: int = 0) -> Any:
    """Return a value that stays as it is, even if its stream writes later samples into the same buffer.

    Tensors, arrays, and the containers and dataclasses round them are copied. Other objects inside a sample, such as a
    tokenizer, are shared.
    """
    kind = type(value)
    if kind in _IMMUTABLE or depth == _DEEPEST:
        return value
    if kind in (list, tuple):
        is_flat = _IMMUTABLE.issuperset(map(type, value))  # as a document's thousands of tokens are
        return kind(value if is_flat else (detached(item, depth + 1) for item in value))
    if isinstance(value, dict | list):
        own = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            own[key] = detached(value[key], depth + 1)
        return own
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.memmap) and not value.flags.writeable:  # a copy would read the whole file
        return value
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(detached(item, depth + 1) for item in value)
    if dataclasses.is_dataclass(kind) or kind is SimpleNamespace or (not depth and is_plain_object(value)):
        own = copy.copy(value)
        names = list(vars(value)) if hasattr(value, "__dict__") else [field.name for field in dataclasses.fields(value)]
        for name in names:
            object.__setattr__(own, name, detached(getattr(value, name), depth + 1))
        return own
    return value


def is_plain_object(value: object) -> bool:
    """Whether its ``__dict__`` is all there is to it, and it is no part of the run."""
    kind = type(value)
    if not hasattr(value, "__dict__") or inspect.isroutine(value) or hasattr(kind, "__del__"):
        return False
    if isinstance(value, torch.nn.Module) or hasattr(kind, "train_dataloader") or is_image(value):
        return False
    is_python_class = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
    return is_python_class and kind.__new__ is object.__new__


def pickled(value: object) -> bytes:
    try:
        return pickle.dumps(detached(value))  # a view would take its whole storage along
    except Exception as error:
        raise StreamError(
            "Ranks and workers hand a stream's samples and batches to each other, so those must be picklable, but: "
            f"{error}. Turn them into plain values or tensors in transform and collate_fn."
        ) from error


def sendable(samples: list[Any]) -> Any:
    """Return what reaches the training process as these samples.

    A DataLoader waits for ever for what its worker cannot pickle, and keeps a file open for each tensor that it sends.
    """
    return samples if get_worker_info() is None else _Parcel(pickled(samples))


class _Parcel:
    """Unpickles as its contents."""

    def __init__(self, contents: bytes) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._contents,)


def copy_with(original: Copied, /, **attributes: object) -> Copied:
    """Return a shallow copy that has these attributes, even if its class refuses assignments."""
    changed = copy.copy(original)
    vars(changed).update(attributes)
    return changed
