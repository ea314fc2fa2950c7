"""A cheap outline of the user's objects, for telling whether a reloaded loader reads the same as the last."""

import inspect
from collections.abc import Mapping
from functools import partial
from os import PathLike

_MOST_PARTS = 2000
_DEEPEST = 12
_OF_A_RUN = ("trainer", "train")


def outline(value: object) -> object:
    """Return something that is equal for objects that were made alike and have not been changed since.

    It holds plain values, the code and closures of functions, and the attributes of objects. What is too large or too
    deep for that is known by its address and length, so outlines compare only while both objects are alive.
    """
    budget = _MOST_PARTS

    def walk(part: object, depth: int) -> object:
        nonlocal budget
        if isinstance(part, str | bytes | int | float | range | PathLike | type | None):
            return part
        inner = _parts_of(part)
        if inner is None or len(inner) > budget or depth > _DEEPEST:
            return id(part), len(inner or ())
        budget -= len(inner)
        return type(part), tuple(walk(one, depth + 1) for one in inner)

    return walk(value, 0)


def _parts_of(value: object) -> list[object] | tuple[object, ...] | None:
    if isinstance(value, list | tuple):
        return value
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return id(value.__code__), value.__defaults__, value.__kwdefaults__, inspect.getclosurevars(value).nonlocals
    if hasattr(value, "train_dataloader"):  # a module leads to its Trainer, whose counters change in every epoch
        attributes = vars(value).items()
        return id(value), {name: one for name, one in attributes if not name.startswith("_") and name not in _OF_A_RUN}
    is_plain_object = hasattr(value, "__dict__") and not inspect.ismodule(value) and not hasattr(value, "shape")
    return [vars(value)] if is_plain_object and not isinstance(value, Mapping) else None
