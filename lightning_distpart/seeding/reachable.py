"""The one walk over a user's objects: all that a dataset holds or uses, such as transforms, generators and files.

`own_generators` seeds each generator by its place in this walk. So a change to the order changes users' draws.
"""

import inspect
import logging
import random
import sys
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

_MOST_OBJECTS = 50_000
_FIRST_ITEMS = 100
_ITEMS_SEARCHED = 10_000  # to touch more would copy them into every forked worker
_CONTAINERS = (dict, list, tuple, deque)
_PLAIN = (str, bytes, int, float, type(None), np.generic, PurePath)
_ENTRY_METHODS = ("__getitem__", "__iter__", "__call__")
_LIBRARIES = sys.stdlib_module_names | {
    "albumentations",
    "lightning",
    "lightning_distpart",
    "monai",
    "numpy",
    "pandas",
    "PIL",
    "polars",
    "pyarrow",
    "pytorch_lightning",
    "scipy",
    "torch",
    "torchmetrics",
    "torchvision",
    "transformers",
    "webdataset",
}
"""Their code names nothing of the user's, and much else. What their objects hold is still followed."""


def reachable(root: object, *, thorough: bool = False, skipped: Container[int] = ()) -> Iterator[object]:
    """Yield ``root`` and what it holds, in an order that is the same in every process.

    That includes what its functions close over and the globals that they name. A ``thorough`` search also goes
    through classes, modules and large containers, where it finds much that a read never touches.
    The objects with ``skipped`` ids are left out.
    """
    near = deque([root])
    far: deque[object] = deque()  # these come last, so that they do not use up the search
    met = {id(root): root}
    while near or far:
        owner = (near or far).popleft()
        yield owner
        if len(met) >= _MOST_OBJECTS:
            continue
        for queue, parts in ((near, _held_by(owner)), (far, _held_remotely_by(owner) if thorough else ())):
            for part in parts:
                if id(part) not in met and not _is_a(part, _PLAIN) and id(part) not in skipped:
                    met[id(part)] = part
                    queue.append(part)


def is_costly(value: Any) -> bool:
    """Whether it is a class or a large container, through which a thorough search may go far."""
    return _is_a(value, type) or (_is_a(value, _CONTAINERS) and len(value) > _FIRST_ITEMS)


def is_generator(value: object) -> bool:
    return _is_a(value, Generator) and not _is_a(value, random.SystemRandom)


def _is_a(value: object, kind: Any) -> bool:
    """By its type, since isinstance would ask a lazy proxy for its ``__class__``."""
    return issubclass(type(value), kind)


def _is_library(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    # Many projects have a package of their own with Hugging Face's name.
    return package in _LIBRARIES or (package == "datasets" and hasattr(sys.modules.get(package), "DatasetBuilder"))


def _items_of(container: Any) -> list[object]:
    return list(islice(dict.values(container) if _is_a(container, dict) else container, _ITEMS_SEARCHED))


def _held_by(owner: Any) -> Iterable[object]:
    """Return the parts that every search follows."""
    if is_costly(owner):
        return ()
    if _is_a(owner, _CONTAINERS):
        return _items_of(owner)
    if _is_a(owner, partial):
        return owner.func, owner.args, owner.keywords
    if _is_a(owner, MethodType | BuiltinMethodType):
        return owner.__self__, getattr(owner, "__func__", None)
    if _is_a(owner, FunctionType):
        return _used_by(owner)
    if _is_opaque(owner):
        return ()
    methods = [getattr(type(owner), name, None) for name in _ENTRY_METHODS]
    return [*getattr(owner, "__dict__", {}).values(), *_slots_of(owner), *filter(inspect.isfunction, methods)]


def _held_remotely_by(owner: Any) -> Iterable[object]:
    """Return the parts that only a thorough search follows."""
    if _is_a(owner, type):
        return _members_of(owner)
    if _is_a(owner, FunctionType):
        return _named_in_modules(owner)
    if not _is_a(owner, _CONTAINERS):
        return () if _is_opaque(owner) else [type(owner)]
    # The first records of a large container stand for all. Code and generators count wherever they are.
    items = _items_of(owner)
    active = set(filter(_is_active, set(map(type, items))))
    return [item for place, item in enumerate(items) if place < _FIRST_ITEMS or type(item) in active]


def _is_active(kind: type) -> bool:
    """Whether objects of this class are code, generators or datasets, and not records."""
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    is_record = hasattr(kind, "keys")  # PyTorch Geometric's can be called
    return (is_callable and not is_record) or issubclass(kind, Generator | torch.utils.data.Dataset)


def _is_opaque(owner: object) -> bool:
    """Through a module, a logger or a Trainer, everything in the process could be reached."""
    if _is_a(owner, ModuleType | logging.Logger | torch.Tensor | np.ndarray) or is_generator(owner):
        return True
    return "fit_loop" in getattr(owner, "__dict__", ())


def _slots_of(owner: object) -> Iterator[object]:
    for kind in type(owner).__mro__:
        if "__slots__" in vars(kind):
            for member in filter(inspect.ismemberdescriptor, vars(kind).values()):
                with suppress(AttributeError):  # it is not set
                    yield member.__get__(owner)


def _members_of(kind: type) -> Iterator[object]:
    """Yield the methods and attributes of a class that a read may use."""
    for base in kind.__mro__:
        members = vars(base)
        if _is_library(members.get("__module__", "builtins")):
            yield from filter(is_generator, members.values())  # as MONAI's transforms share one
            continue
        for name, member in members.items():
            if _is_a(member, staticmethod | classmethod):
                yield member.__func__
            elif _is_a(member, property | cached_property):
                yield getattr(member, "fget", None) or getattr(member, "func", None)
            elif name != "__init__" and (_is_a(member, FunctionType) or not name.startswith("__")):
                yield member


def _used_by(function: FunctionType) -> list[object]:
    """Return a function's defaults, the variables that it closes over, and the globals that it names."""
    closed_over = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not set
            closed_over.append(cell.cell_contents)
    named = [function.__globals__[name] for name in _names_used_by(function) if name in function.__globals__]
    return [function.__defaults__, function.__kwdefaults__, closed_over, *named]


def _named_in_modules(function: FunctionType) -> list[object]:
    """Return what names such as ``config.augment`` stand for."""
    names = _names_used_by(function)
    found: list[Any] = []
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if _is_a(value, ModuleType) and not _is_library(value.__name__) and all(value is not one for one in found):
                namespaces.append(vars(value))
            found.append(value)
    return found


def _names_used_by(function: FunctionType) -> list[str]:
    is_library = _is_library(function.__globals__.get("__name__"))
    return [] if is_library else sorted(set(_names_in(function.__code__)))


def _names_in(code: CodeType) -> Iterator[str]:
    """A comprehension or an inner function has code of its own."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)
