"""A public object pickles as its public name and its constructor's arguments, so that the inside is free to change.

`core.migrations` turns what earlier releases pickled into the same form.
"""

import copyreg
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch

from lightning_distpart.core import migrations

_PUBLIC_MODULES = ("lightning_distpart", "lightning_distpart.graph")


class PickledByArguments:
    """Pickles and deep-copies an exported class, and any subclass of it, as a call of that class's constructor.

    An argument is taken from the attribute of its name, with or without a leading underscore. Override `_arguments` for
    the others. The pickle also holds the attributes that `_KEPT` names, and those that a user or a subclass has added.
    A private attribute that only a later method sets needs a default in the class, or it is taken for the user's.

    The constructor runs when the loaded object is first used. Until then its dataset may be half loaded, if that refers
    back to it. A spawned worker often gets an object that it never uses, and so does not pay for it.
    """

    _KEPT: tuple[str, ...] = ()
    """The attributes or properties that are set again after the constructor."""
    _pending: dict[str, Any] | None = None
    """The arguments, from loading until the first use."""
    _own_attributes: frozenset[str] = frozenset()
    """Those that the constructor sets."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls) and cls.__module__.startswith(_PUBLIC_MODULES[0] + "."):
            cls.__init__ = _noting_attributes(cls, cls.__init__)  # type: ignore[method-assign]

    def _arguments(self) -> dict[str, Any]:
        """Return what the constructor needs to make this object again, or nothing to pickle all its attributes.

        The key "classmethod" may name another constructor.
        """
        return _arguments_among(vars(self), _exported_base(type(self)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        self._construct()
        if name := _public_name(type(self)):
            return _blank, (name,), self.__getstate__()
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        if not (arguments := self._arguments()):
            return {**vars(self), "_pending": None}
        state = {name: value for name, value in vars(self).items() if not self._is_own(name)}
        state |= {name: getattr(self, name) for name in self._KEPT}
        return {**state, "_pending": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        base = _exported_base(type(self))
        if "_pending" not in state and base is not object:
            found = _arguments_among(state, base)
            named_alike = {name: state[name] for name in found if name in state}
            arguments, state = migrations.from_release(base.__name__, state, found)
            state |= {"_pending": arguments, "_named_alike": named_alike}
        vars(self).update(state)

    def __copy__(self) -> Any:
        self._construct()
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("__"):
                self._construct()
            return object.__getattribute__(self, name)

    def _is_own(self, name: str) -> bool:
        return name in self._own_attributes or (name.startswith("_") and hasattr(_exported_base(type(self)), name))

    def _construct(self) -> None:
        if self._pending is None:
            return
        base: Any = _exported_base(type(self))
        arguments = dict(self._pending)
        loaded = self.__dict__
        self.__dict__ = {}
        try:
            if "classmethod" in arguments:
                self.__dict__ = getattr(base, arguments.pop("classmethod"))(**arguments).__dict__
            else:
                base.__init__(self, **arguments)
        except BaseException:
            self.__dict__ = loaded  # so that the next use fails in the same way
            raise
        # A release's attribute with an argument's name is a subclass's, unless the package has one of that name.
        of_subclass = {name: value for name, value in loaded.pop("_named_alike", {}).items() if not hasattr(self, name)}
        for name, value in (of_subclass | loaded | {"_pending": None}).items():
            object.__setattr__(self, name, value)


class Unchangeable(PickledByArguments):
    """Refuses an assignment that would have no effect. A subclass's own attributes are its own business."""

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            self._construct()
            is_ours = name in self._own_attributes or (self._own_attributes and _public_name(type(self)))
            if is_ours and not getattr(getattr(type(self), name, None), "fset", None):
                raise AttributeError(
                    f"Assigning {name} would not change a {type(self).__name__}. Only the weights of a Weighted or a "
                    "MultiTask, and the proportions of a Balanced, can be assigned. Make a new one; in a Trainer, "
                    "give it to the DataModule, and set reload_dataloaders_every_n_epochs=1."
                )
        super().__setattr__(name, value)


def _blank(name: str) -> Any:
    """Return an object of the exported class with this name, before any state has been given to it."""
    module, _, kind = name.partition(":")
    if module not in _PUBLIC_MODULES or kind not in sys.modules[module].__all__:
        raise ValueError(f"This version of lightning_distpart has no {name}. Upgrade it.")
    return object.__new__(getattr(sys.modules[module], kind))


_blank.__module__ = _PUBLIC_MODULES[0]
# With weights_only=True, torch still gives an object its state only if the user has allowed that object's class.
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([_blank])


def _public_name(kind: type) -> str | None:
    for module in _PUBLIC_MODULES:
        if vars(sys.modules[module]).get(kind.__name__) is kind:
            return f"{module}:{kind.__name__}"
    return None


def _exported_base(kind: type) -> type:
    """Return the nearest class that the package exports, or ``object`` for an internal class."""
    return next(filter(_public_name, kind.__mro__), object)


@cache
def _parameters(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def _arguments_among(attributes: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Where there are both, the name without an underscore is a subclass's."""
    return {name: attributes[key] for name in _parameters(kind) for key in (name, f"_{name}") if key in attributes}


def _noting_attributes(kind: type, init: Callable[..., None]) -> Callable[..., None]:
    """Have an exported class's constructor note what it sets, which tells those attributes from a subclass's."""

    @wraps(init)
    def noting_init(self: PickledByArguments, *args: Any, **kwargs: Any) -> None:
        before = set(vars(self))
        init(self, *args, **kwargs)
        self._pending = None
        if _public_name(kind):
            self._own_attributes = frozenset(vars(self)) - before

    return noting_init
