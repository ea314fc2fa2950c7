"""Finding the objects that a dataset holds: its transforms, generators, files and queues."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType

_MOST_OBJECTS = 2000
_MOST_PARTS = 100  # a larger container holds data, not transforms


def reachable(root: object, is_leaf: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """Yield ``root`` and what it holds, nearest first, in an order that is the same in every process.

    That includes what its functions close over, and the globals that they name. A leaf is yielded but not entered.
    """
    queue, met = [root], {id(root)}
    for owner in queue:
        yield owner
        if len(queue) >= _MOST_OBJECTS or is_leaf(owner):
            continue
        for part in _held_by(owner):
            if id(part) not in met and not issubclass(type(part), str | int | float | type):
                met.add(id(part))
                queue.append(part)


def _names_in(code: CodeType) -> Iterator[str]:
    """A comprehension or an inner function has code of its own, which `inspect.getclosurevars` does not enter."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _held_by(owner: object) -> Collection[object]:
    if issubclass(type(owner), dict | list | tuple):
        parts = dict.values(owner) if isinstance(owner, dict) else owner
        return parts if len(parts) <= _MOST_PARTS else ()  # type: ignore[arg-type,return-value]
    if isinstance(owner, partial):
        return owner.func, owner.args, owner.keywords
    if inspect.ismethod(owner):
        return owner.__self__, owner.__func__
    if inspect.isfunction(owner):
        with suppress(ValueError):  # a variable of the closure is not set
            found = inspect.getclosurevars(owner)
            names = sorted(set(_names_in(owner.__code__)) & owner.__globals__.keys())
            named = [owner.__globals__[name] for name in names]
            return owner.__defaults__, found.nonlocals, *named
    # Through a module, a logger or a Trainer, everything in the process could be reached.
    if inspect.ismodule(owner) or isinstance(owner, logging.Logger):
        return ()
    if "fit_loop" in (attributes := getattr(owner, "__dict__", {})):
        return ()
    methods = [getattr(type(owner), name, None) for name in ("__getitem__", "__iter__", "__call__")]
    return [*attributes.values(), *filter(inspect.isfunction, methods)]
