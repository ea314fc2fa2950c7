"""Checks of plain arguments, shared by every floor."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

Choice = TypeVar("Choice")


def whole_number(name: str, value: Any, *, minimum: int | None = None) -> int:
    """Return ``value`` as a plain int, or raise an error that names the argument."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def function(name: str, value: Choice) -> Choice:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")
    return value


def one_of(name: str, value: Choice, choices: Sequence[Any]) -> Choice:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
