"""A graph's arrays, from the forms that users have them in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from lightning_distpart.order.keys import Ints, int_range

MAX_NODES = 2**31 - 1
NODE_FIELD = "node/"
EDGE_FIELD = "edge/"
FIELDS = (NODE_FIELD, EDGE_FIELD)
"""What the name of a field begins with, in a graph and in its folder."""
_OF_EVERY_BATCH = ("x", "y", "edge_index", "n_id", "seeds", "batch_size", "fields", "to", "pin_memory")
NodeIds = NDArray[np.int32]
Numbers = ArrayLike | torch.Tensor
"""Numbers as users have them: in a tensor, an array or nested lists."""


def as_array(name: str, values: Numbers) -> NDArray[Any]:
    """Return numbers as an array that may share memory with ``values``."""
    if isinstance(values, torch.Tensor):
        if values.layout is not torch.strided and name == "edge_index":
            raise TypeError("edge_index is a sparse matrix. Pass its (2, edges) indices, or use Graph.from_csr.")
        tensor = values.detach().cpu().to_dense().as_subclass(torch.Tensor)
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Give all rows one length.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be an array of numbers, not a {type(values).__name__} of {array.dtype}. Give a sparse "
            "matrix's edges to Graph.from_csr or its values as .toarray(), and a PyG Data to Graph.from_pyg."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_integers(name: str, values: Numbers) -> NDArray[Any]:
    array = as_array(name, values)
    if not array.size:  # an empty list gives floats
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}. Cast it, as with .long() or .astype(int).")
    return array


def require_ids_below(name: str, ids: NDArray[Any], num_nodes: int) -> None:
    if ids.size and (ids.min() < 0 or ids.max() >= num_nodes):
        raise ValueError(
            f"{name} holds ids from {ids.min()} to {ids.max()}, but the graph has {num_nodes} nodes. Number the nodes "
            "from 0, with a row of features and labels for each."
        )


def as_node_ids(name: str, nodes: Numbers, num_nodes: int) -> Ints:
    """Return a new array of distinct ids, from ids or a mask."""
    array = as_array(name, nodes)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must be a list of node ids, or one mask.")
    if array.dtype.kind == "b":
        if len(array) != num_nodes:
            raise ValueError(f"{name} is a mask of {len(array)} values, but the graph has {num_nodes} nodes.")
        return np.flatnonzero(array)
    ids = as_integers(name, array)
    require_ids_below(name, ids, num_nodes)
    distinct, counts = np.unique(ids, return_counts=True)
    for node in distinct[counts > 1]:
        raise ValueError(f"{name} holds node {node} more than once. Give distinct ids, or a mask of dtype bool.")
    return ids.astype(np.int64)


def as_rows(name: str, values: Numbers | None) -> NDArray[Any] | None:
    """Return features or labels, with integer labels as the int64 that losses need."""
    if values is None:
        return None
    array = as_array(name, values)
    if not array.ndim:
        raise ValueError(f"{name} is a single number, but must have a row for each node.")
    integer_labels = name == "labels" and array.dtype.kind in "iu"
    return np.ascontiguousarray(array, np.int64 if integer_labels else None)


def as_fields(kind: str, fields: Mapping[str, Numbers], length: int) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, values in fields.items():
        if name in _OF_EVERY_BATCH:
            raise ValueError(f"A field cannot be named {name!r}, which every batch has itself. Rename or delete it.")
        arrays[kind + name] = rows = np.ascontiguousarray(as_array(name, values))
        if len(rows) != length:
            raise ValueError(f"{name} has {len(rows)} rows, but the graph has {length} {kind[:-1]}s. Give one each.")
    return arrays


def group_by_target(edges: NDArray[Any], num_nodes: int) -> tuple[Ints, NodeIds]:
    """Return each node's in-neighbours in rising order, so that the order of the given edges does not matter."""
    sources, targets = edges
    # Sorting packed pairs is ten times as fast as an argsort.
    pairs = targets.astype(np.int64)
    pairs <<= 32
    np.bitwise_or(pairs, sources, out=pairs, dtype=np.int64, casting="unsafe")
    pairs.sort()
    return np.searchsorted(pairs, int_range(num_nodes + 1) << 32), pairs.astype(np.int32)
