"""A saved graph: a ``.npy`` file for each array, and ``graph.json``, which lists them."""

import json
import os
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.runtime.source import digest, digest_of_text

FORMAT_VERSION = 1
INDEX = "graph.json"


def write(folder: Path, arrays: dict[str, NDArray[Any]], edges: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    entries = {
        name: {"file": _file_name(name, number), "shape": list(array.shape)}
        for number, (name, array) in enumerate(arrays.items())
    }
    # The index goes first and comes last, so that a save that is cut off cannot be opened as a mix of two graphs.
    (folder / INDEX).unlink(missing_ok=True)
    for name, array in arrays.items():
        _replace(folder / str(entries[name]["file"]), partial(np.save, arr=array, allow_pickle=False))
    contents = digest_of_text([(name, digest(array)) for name, array in arrays.items()])
    index = json.dumps({"version": FORMAT_VERSION, "edges": edges, "contents": contents, "arrays": entries}, indent=2)
    _replace(folder / INDEX, lambda file: file.write(index.encode()))


def read(folder: Path) -> tuple[dict[str, NDArray[Any]], str, str]:
    """Return the mapped arrays, the digest of the edges, and that of all the arrays."""
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} holds no saved graph: it has no {INDEX}. Write one with graph.save(folder), on one rank and "
            "before the others open it, as in prepare_data()."
        )
    try:
        index = json.loads((folder / INDEX).read_text())
        if (version := index["version"]) == FORMAT_VERSION:
            arrays = {name: _mapped(folder, **entry) for name, entry in index["arrays"].items()}
            return arrays, index["edges"], index["contents"]
    except (OSError, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The graph in {folder} is damaged ({error!r}). Save it again.") from error
    raise ValueError(
        f"The graph in {folder} has format version {version}, and this release reads version {FORMAT_VERSION}. "
        "Upgrade lightning_distpart."
    )


def _file_name(name: str, number: int) -> str:
    """A split's name is the user's, and may hold characters that a file's cannot."""
    return f"{name}.npy" if name.isidentifier() else f"array{number}.npy"


def _mapped(folder: Path, file: str, shape: list[int]) -> NDArray[Any]:
    array = np.load(folder / file, mmap_mode="r", allow_pickle=False)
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
