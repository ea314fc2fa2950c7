"""A saved graph: a ``.npy`` file for each array, and ``graph.json``, which lists them."""

import json
import os
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.data.fingerprint import digest, digest_of_text
from lightning_distpart.graph.arrays import FIELDS

FORMAT_VERSIONS = (1, 2)
"""A folder has 2 only if it holds fields, which a reader of version 1 would drop."""
INDEX = "graph.json"


class SavedGraph(NamedTuple):
    """A folder's mapped arrays, and the digests that were saved with them."""

    arrays: dict[str, NDArray[Any]]
    edges: str
    contents: str
    """Of all the arrays together."""
    digests: dict[str, str]
    """Of each array. The first release did not save these."""


def digest_of_edges(indptr: NDArray[Any], indices: NDArray[Any]) -> str:
    return digest(indptr)[:8] + digest(indices)[:8]


def write(folder: Path, arrays: dict[str, NDArray[Any]], edges: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The index goes first and comes last, so that a save that is cut off cannot be opened as a mix of two graphs.
    (folder / INDEX).unlink(missing_ok=True)
    entries = {}
    for number, (name, array) in enumerate(arrays.items()):
        # A split's name is the user's, and may hold characters that a file's cannot.
        file_name = f"{name}.npy" if name.isidentifier() else f"array{number}.npy"
        entries[name] = {"file": file_name, "shape": array.shape}
        _replace(folder / file_name, partial(np.save, arr=array))
    digests = _digests(arrays)
    proofs = {"edges": edges, "contents": _digest_of_all(digests), "digests": digests}
    version = 2 if any(name.startswith(FIELDS) for name in arrays) else 1
    index = json.dumps({"version": version, **proofs, "arrays": entries}, indent=2)
    _replace(folder / INDEX, lambda file: file.write(index.encode()))


def read(folder: Path) -> SavedGraph:
    """Map the arrays, without reading them."""
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} holds no saved graph: it has no {INDEX}. Write one with graph.save(folder), on one rank and "
            "before the others open it, as in prepare_data()."
        )
    try:
        index = json.loads((folder / INDEX).read_text())
        if (version := index["version"]) in FORMAT_VERSIONS:
            arrays = {name: _mapped(folder, **entry) for name, entry in index["arrays"].items()}
            return SavedGraph(arrays, index["edges"], index["contents"], dict(index.get("digests", {})))
    except (OSError, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The graph in {folder} is damaged ({error!r}). Save it again.") from error
    raise ValueError(
        f"The graph in {folder} has format version {version}, which is too new. Upgrade lightning_distpart."
    )


def verify(folder: Path, saved: SavedGraph, *, features: bool) -> None:
    """Read the arrays, and compare them with their digests. Features and fields, the bulk, only if asked."""
    arrays = saved.arrays
    is_whole = arrays.keys() >= {"indptr", "indices"}
    is_whole = is_whole and digest_of_edges(arrays["indptr"], arrays["indices"]) == saved.edges
    if features:
        is_whole &= _digest_of_all(_digests(arrays)) == saved.contents
    else:
        left_out = ("indptr", "indices", "features", *FIELDS)
        small = {name: arrays[name] for name in saved.digests.keys() & arrays if not name.startswith(left_out)}
        is_whole &= _digests(small).items() <= saved.digests.items()
    if not is_whole:
        raise ValueError(f"The graph in {folder} is damaged: its arrays are not those that were saved. Save it again.")


def _digests(arrays: dict[str, NDArray[Any]]) -> dict[str, str]:
    return {name: digest(array) for name, array in arrays.items()}


def _digest_of_all(digests: dict[str, str]) -> str:
    return digest_of_text(list(digests.items()))


def _mapped(folder: Path, file: str, shape: list[int]) -> NDArray[Any]:
    array = np.load(folder / file, mmap_mode="r")
    if list(array.shape) != shape:
        raise ValueError(f"{file} has shape {array.shape}, not {tuple(shape)}")
    return np.asarray(array)  # a plain view, which is quicker to index


def _replace(path: Path, fill: Callable[[BinaryIO], object]) -> None:
    """Writing over a file in place would crash the processes that have it mapped."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            fill(file)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
