"""Checks of plain arguments, shared by every floor."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

Choice = TypeVar("Choice")
# Positions are 64-bit ints.
MOST_SAMPLES = 2**63 - 1
MOST_STEPS = 10**18


def whole_number(name: str, value: Any, *, minimum: int | None = None, maximum: int | None = None) -> int:
    """Return ``value`` as a plain int, or raise an error that names the argument."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {number:,}.")
    return number


def epoch_length(name: str, value: object, maximum: int) -> int:
    """Return a count of an epoch's samples or steps."""
    return whole_number(name, value, minimum=1, maximum=maximum)


def virtual_device_count(value: object) -> int | None:
    return None if value is None else whole_number("virtual_devices", value, minimum=1, maximum=2**16)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def function(name: str, value: Choice) -> Choice:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")
    return value


def one_of(name: str, value: Choice, choices: Sequence[object]) -> Choice:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_batch_sizes(batch_size: int | None, global_batch_size: int | None) -> None:
    if batch_size is not None and global_batch_size is not None:
        raise ValueError(
            f"Got both batch_size={batch_size} and global_batch_size={global_batch_size}. "
            "Give batch_size for each device, or global_batch_size for all together."
        )
    for name, value in (("batch_size", batch_size), ("global_batch_size", global_batch_size)):
        if value is not None:
            whole_number(name, value, minimum=1)


def positive_number(name: str, value: object, *, or_infinite: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not float(value) > 0 or (math.isinf(value) and not or_infinite):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)
