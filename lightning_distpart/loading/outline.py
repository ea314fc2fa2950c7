"""An outline of the user's objects, for telling whether a reloaded loader would read the same as the last one."""

import inspect
import logging
import re
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import partial
from os import PathLike
from types import CodeType, FunctionType

_MOST_PARTS = 20_000
_PLAIN = str | bytes | int | float | range | PathLike | re.Pattern | None
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def outline(root: object, *, complete: bool) -> list[object] | None:
    """List the plain values that ``root`` leads to, through attributes, closures and the globals of the user's code.

    Equal lists mean objects that were made alike and have not been changed since. What cannot be looked into, such as
    an array or an extension's object, is known by its address; or with ``complete``, makes the result None.
    """
    found: list[object] = []
    seen: dict[int, tuple[int, object]] = {}  # which keeps each alive, so that no address is used twice
    names: set[str] = set()
    # A Python module, a Lightning module or a Trainer leads to everything. Only what the code names is followed there.
    wide: list[tuple[object, set[str]]] = []
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, _PLAIN):
            found.append(value)
        elif id(value) in seen:
            found.append(("as before", seen[id(value)][0]))
        else:
            seen[id(value)] = len(seen), value
            parts = [] if _is_wide(value) else _parts_of(value, names)
            if parts is None or len(found) + len(queue) + len(parts) > _MOST_PARTS:
                if complete:
                    return None
                parts = [id(value)]
            if _is_wide(value):
                wide.append((value, set()))
            found.append((type(value), len(parts)))
            queue.extend(parts)
        if not queue:
            queue.extend(_named_attributes(wide, names))
    return found


def _is_wide(value: object) -> bool:
    if inspect.ismodule(value):
        return value.__name__ == "__main__" or not _is_library_file(getattr(value, "__file__", None))
    return hasattr(type(value), "train_dataloader")


def _named_attributes(wide: list[tuple[object, set[str]]], names: set[str]) -> Iterator[object]:
    for owner, followed in wide:
        for name in sorted(names - followed):
            followed.add(name)
            try:
                yield getattr(owner, name)
            except Exception:  # most names are other objects', and a property may raise outside its hook
                continue


def _parts_of(value: object, names: set[str]) -> list[object] | None:
    if isinstance(value, list | tuple | deque | set | frozenset):
        return list(value) if len(value) <= _MOST_PARTS else None
    if isinstance(value, dict):
        return [*value, *value.values()] if len(value) <= _MOST_PARTS else None
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return _parts_of_function(value, names)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        own = [kind for kind in value.__mro__ if _is_wide(inspect.getmodule(kind))]
        return [id(value), *(part for kind in own for name, part in vars(kind).items() if not _is_bookkeeping(name))]
    # What processes share is never out of date, and the rest of these do not change.
    is_shared = type(value).__module__.startswith("multiprocessing")
    if is_shared or inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, logging.Logger):
        return [id(value)]
    return [type(value), vars(value)] if hasattr(value, "__dict__") and not hasattr(type(value), "shape") else None


def _parts_of_function(function: FunctionType, names: set[str]) -> list[object]:
    closure = inspect.getclosurevars(function).nonlocals
    parts: list[object] = [id(function.__code__), function.__defaults__, function.__kwdefaults__, closure]
    if _is_library_file(function.__code__.co_filename):
        return parts
    own_names = sorted(_names_in(function.__code__))
    names.update(own_names)
    return [*parts, *(function.__globals__[name] for name in own_names if name in function.__globals__)]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_bookkeeping(name: str) -> bool:
    is_special = name.startswith("__") and name not in ("__iter__", "__next__", "__getitem__", "__call__")
    return is_special or name == "_abc_impl"


def _is_library_file(path: str | None) -> bool:
    return path is None or path.startswith((*_LIBRARY_FOLDERS, "<frozen"))
