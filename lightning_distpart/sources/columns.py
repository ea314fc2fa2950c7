"""Checking what a user gives to a source: the dataset, and a column of weights, counts, labels or keys for it.

A column may be a list, an array, a tensor or a Series. Each ``as_`` function returns one form for all of those, or
raises an error that names the faulty value.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_distpart.core.source import AnySource, Classes
from lightning_distpart.data.datasets import beneath_subsets
from lightning_distpart.data.foreign import is_from
from lightning_distpart.data.tables import is_table
from lightning_distpart.order.keys import Floats, Ints, int_range

_LARGEST_EXACT = 2**53  # of the ints in a float64


class ArrayConvertible(Protocol):
    """Anything with a length that NumPy can convert, such as a pandas Series."""

    def __len__(self) -> int: ...

    def __array__(self) -> NDArray[Any]: ...


Weights = Sequence[float] | Sequence[torch.Tensor] | NDArray[Any] | torch.Tensor | ArrayConvertible
"""A number for each sample, class or task, as a list, array, tensor or Series."""


# LightningCLI builds and saves an argument by its type at run time, and can do neither for Any. Type checkers get Any,
# since a dataset may be any object with a length and indices.
if TYPE_CHECKING:
    Data: TypeAlias = Any
    Labels: TypeAlias = Sequence[Hashable] | NDArray[Any] | torch.Tensor | ArrayConvertible
    """A class for each sample, as a list, array, tensor or Series."""
    Lengths: TypeAlias = Any
    Name: TypeAlias = Any
    Shares: TypeAlias = Any
else:
    Data = AnySource | Dataset | list[int] | list[float] | list[list[int]] | range
    """A source or a dataset. A list of any items would take in an override with a typo."""
    Labels = list[int] | list[str] | list[list[int]] | list[list[str]]
    Lengths = list[int] | list[list[int]] | Callable[[Any], Any]
    Name = str
    Shares = dict[str, float] | dict[int, float] | list[float]


def indexable_length(dataset: Any) -> int:
    """Return the length of a dataset that is indexed by position, and refuse anything else."""
    kind = type(dataset).__name__
    if isinstance(dataset, AnySource):
        raise TypeError(
            f"Expected a dataset, but got the source {kind}. Give it to the DataModule or the loader as it is, or pass "
            "the map-style dataset that it was made from."
        )
    if isinstance(dataset, DataLoader):
        raise TypeError("Expected a dataset, but got a DataLoader. Pass its .dataset.")
    leaf = beneath_subsets(dataset)
    # A polars DataFrame's index does give a row, as a frame, which a collate_fn can join.
    if hasattr(dataset, "iloc") or (is_table(leaf) and not is_from(leaf, "polars", "DataFrame")):
        raise TypeError(
            f"A {type(leaf).__name__} is indexed by label or column, not by position. Pass a list or an array of its "
            "rows, wrap it in a Dataset, or use Stream(table) by itself."
        )
    # A dict with the keys 0 to n-1 is a dataset to PyTorch too.
    unsuitable = isinstance(dataset, str | bytes | IterableDataset) or (
        isinstance(dataset, Mapping) and 0 not in dataset
    )
    if unsuitable or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            f"Expected a dataset with a length and the indices 0, 1, 2, ..., but got {kind}. Pass a map-style Dataset, "
            "a list, a range, an array or a tensor. An iterable, or a function that yields samples, goes into "
            "Stream(...), which a DataModule, a loader, MultiTask, Packed and Bucketed take."
        )
    size = len(dataset)
    if isinstance(dataset, tuple) and size <= 3 and len({getattr(item, "shape", ()) for item in dataset}) > 1:
        raise TypeError(f"A tuple of {size} arrays would be {size} samples. Pass TensorDataset(X, y), or a list.")
    if not size:
        raise ValueError(f"The dataset ({kind}) is empty. It needs at least one sample.")
    return size


def as_weights(name: str, values: Weights, length: int | None = None, *, each: str = "sample") -> Floats:
    """Return finite float64 weights, none negative and not all zero. They may share memory with ``values``."""
    column = _as_column(name, values, length, each)
    if column.dtype.kind not in "biuf" and not all(isinstance(value, Real | Decimal) for value in column):
        raise TypeError(f"{name} must be real numbers, one for each {each}, but they look like {column[:3]}.")
    weights = column.astype(np.float64, copy=False)
    if len(wrong := np.flatnonzero((weights < 0) | np.isinf(weights))):
        raise ValueError(
            f"{name}[{wrong[0]}] is negative or infinite ({weights[wrong[0]]}). Give finite values of 0 or more."
        )
    highest = weights.max()
    if not highest:
        raise ValueError(f"The {name} are all zero, so nothing can be drawn. Make at least one positive.")
    # Far from 1, a sum would overflow or lose its precision.
    return weights if 1e-100 < highest < 1e100 else weights / highest


def as_shares(name: str, values: Weights | Mapping[Any, float], keys: Sequence[Hashable], *, each: str) -> Floats:
    """Return a share for each key, from a dict or Series by key, or from a list in order."""
    if hasattr(values, "items"):
        by_key = dict(values.items())
        if odd := list(by_key.keys() ^ keys):
            raise ValueError(
                f"{name} must name each {each} and nothing else, but lack or add {odd[:5]}. There are {keys[:5]}, and "
                "a share of 0 leaves one out."
            )
        values = [by_key[key] for key in keys]
    return as_weights(name, values, len(keys), each=each)


def as_counts(name: str, values: Weights, length: int, *, each: str) -> Ints:
    """Return a new array of whole numbers, none negative and not all zero."""
    column = _as_column(name, values, length, each)
    counts = as_weights(name, column, length, each=each)
    if len(wrong := column[(column > _LARGEST_EXACT) | (column % 1 > 0)]):
        raise ValueError(f"{name} must be at most {_LARGEST_EXACT:,}, and whole numbers, but one is {wrong[0]}.")
    return counts.astype(np.int64)


def as_classes(labels: Labels, length: int, name: str = "labels") -> Classes:
    """Return the distinct labels in sorted order, and each sample's place among them."""
    column = _as_column(name, labels, length, "sample")
    if column.dtype == object:
        return _classes_of_objects(name, column)
    classes, codes = np.unique(column, return_inverse=True)
    if classes.dtype.kind == "f" and len(classes) > length / 2 and np.any(classes % 1):
        raise ValueError(
            f"{name} look like measurements, not classes: {len(classes)} values such as {classes[:3]}. Bin them."
        )
    return classes.tolist(), codes.astype(np.int64, copy=False)


def as_memberships(labels: Any, length: int) -> tuple[list[Any], Ints, Ints | None]:
    """As `as_classes`, but a sample may have several labels. Then each code comes with its sample, in a third array."""
    table = as_array("labels", labels.toarray() if hasattr(labels, "toarray") else labels)  # of a sparse matrix
    if table.dtype == object:  # a Series of rows may make a table too
        table = as_array("labels", table.tolist())
    if table.shape[:1] != (length,) or table.shape[1:] == (1,) or not isinstance(_hashable(table[0]), tuple | Set):
        return *as_classes(table, length), None
    if table.dtype.kind in "biuf" and ((table == 0) | (table == 1)).all():
        samples, names = np.nonzero(table)
        if hasattr(labels, "columns"):
            names = np.array(labels.columns, object)[names]
    else:
        rows = list(map(_hashable, table))
        is_fuzzy = table.dtype.kind == "f" or (table.dtype.kind == "i" and table.min() < 0)
        if is_fuzzy or not all(isinstance(row, tuple | Set) for row in rows):
            raise ValueError(
                f"labels such as {rows[:3]} are neither multi-hot nor lists of classes. Give rows of 0 and 1, as with "
                "labels > 0.5, or a list for every sample."
            )
        rows = list(map(set, rows))
        samples = np.repeat(int_range(length), list(map(len, rows)))
        names = np.fromiter((label for row in rows for label in sorted(row, key=repr)), object)
    classes, codes = as_classes(names, len(names))
    unlabelled = np.setdiff1d(int_range(length), samples)
    codes = np.append(codes, np.full_like(unlabelled, len(classes)))
    return [*classes, None] if len(unlabelled) else classes, codes, np.append(samples, unlabelled)


def as_keys(keys: Labels, length: int) -> Classes:
    """As `as_classes`, but a key may also be a tuple, or a row of a table."""
    table = as_array("keys", keys)
    if table.ndim > 1 and table.shape[1] > 1:
        table = np.fromiter(table.tolist(), object)
    return as_classes(table, length, "keys")


def as_array(name: str, values: Any) -> NDArray[Any]:
    """Return an array of any shape. What NumPy would change on the way, such as strings, stays Python objects."""
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu().to_dense()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(values, Mapping | set | str) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list, array, tensor or Series, not {type(values).__name__}.")
    if np.ma.is_masked(values):
        values = values.tolist()  # with None for what is masked
    elif hasattr(values, "ndim") or (hasattr(values, "__array__") and _is_numeric(values)):
        return np.asarray(values)
    elif isinstance(values, list | tuple) and torch.Tensor in map(type, values):
        values = list(map(_hashable, values))
    # NumPy would pad every string to the longest, and quietly turn a NaN or an int among strings into a string.
    objects = np.asarray(values, dtype=object)
    if not all(issubclass(kind, Real | np.bool_) for kind in set(map(type, objects.flat))):
        return objects
    array = np.asarray(values)
    is_rounded = array.dtype.kind == "f" and np.any(np.abs(array) >= _LARGEST_EXACT)  # ints that fit no one type
    return objects if is_rounded else array


def _as_column(name: str, values: object, length: int | None, each: str) -> NDArray[Any]:
    column = as_array(name, values)
    if column.shape[1:] == (1,):
        column = column[:, 0]
    if column.ndim != 1 or not column.size:
        raise ValueError(f"{name} have shape {column.shape}, but must be one value for each {each}.")
    if length not in (None, len(column)):
        raise ValueError(f"Got {len(column)} {name}, but need {length}: one for each {each}, in order.")
    if column.dtype == object:
        column = np.fromiter(map(_hashable, column), object)
        missing = np.flatnonzero(list(map(_is_missing, column)))
    else:
        missing = np.flatnonzero(column != column)
    if len(missing):
        raise ValueError(
            f"{name}[{missing[0]}] is missing or has a missing part ({column[missing[0]]}); {len(missing)} in all are "
            "None or NaN. Fill them in, or leave those samples out with a Subset."
        )
    return column


def _hashable(label: Any) -> Any:
    """Turn a row into a tuple, and a tensor, which is hashed by its address, into plain numbers."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    return tuple(map(_hashable, label)) if isinstance(label, tuple | list) else label


def _is_missing(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _classes_of_objects(name: str, labels: NDArray[Any]) -> Classes:
    """Sort only the distinct labels. Sorting them all would take several times the time and memory."""
    with suppress(TypeError):
        classes = sorted(set(labels))
        # Sets can be compared, but have no order that would be the same in every process.
        if all(before < after for before, after in pairwise(classes)):
            places = {label: place for place, label in enumerate(classes)}
            return classes, np.fromiter(map(places.get, labels), np.int64)
    raise TypeError(
        f"{name} of the types {sorted({type(label).__name__ for label in labels})} cannot be sorted into classes. Give "
        "all as strings, all as ints, or as tuples with one type in each place; for sets, str(sorted(label)) makes a "
        "class of each combination."
    )


def _is_numeric(column: Any) -> bool:
    """A column of polars or pyarrow has one type, so its first value speaks for all."""
    return np.asarray(column[:1] if hasattr(column, "__getitem__") else column).dtype.kind in "biuf"
