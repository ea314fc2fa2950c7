"""Putting a wrapper in the place of one object's method, and taking it out again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Around = Callable[..., Any]
"""Takes the inner call, followed by that call's arguments."""


class Wrapper:
    """Stands in a method's place. A pickle or a deep copy of the owner has the plain method."""

    def __init__(self, owner: object, name: str, *arounds: Around) -> None:
        self._owner = owner
        self._name = name
        self._original = getattr(owner, name)
        self._was_own = name in vars(owner)
        self.send_through(arounds)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def send_through(self, arounds: Sequence[Around]) -> None:
        """Have each call pass through these, of which the first is the outermost."""
        self._call = self._original
        for around in reversed(arounds):
            self._call = partial(around, self._call)

    def remove(self) -> None:
        """Put the method back. If other code has wrapped it since, this wrapper stays, and only forwards."""
        self._call = self._original
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._was_own:
                setattr(self._owner, self._name, self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._was_own:
            return partial, (self._original,)
        # Not the bound method, which is pickled by its function's name. A decorator may have changed that.
        return getattr, (self._owner, self._name)
