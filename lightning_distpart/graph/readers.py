"""The Reddit data set's two layouts on disk. Nothing is unpickled."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lightning_distpart.graph.graph import USUAL_SPLITS, Graph

_WITH_MASK = "reddit_with_mask.npz"
_DGL_DATA = "reddit_data.npz"
_DGL_GRAPHS = "reddit_graph.npz", "reddit_self_loop_graph.npz"


def read_reddit(path: str | os.PathLike[str]) -> Graph:
    """Read the Reddit data set from files that you have downloaded.

    It reads DGL's ``reddit_data.npz`` with ``reddit_graph.npz`` or ``reddit_self_loop_graph.npz``, or else the single
    file ``reddit_with_mask.npz``. Nothing is unpickled.

    Args:
        path: A folder with those files, or one of the files. In a folder, ``reddit_with_mask.npz`` is preferred, then
            ``reddit_graph.npz``.

    Returns:
        A `Graph` with float32 features, int64 labels and the splits ``"train"``, ``"val"`` and ``"test"``.

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If a file is damaged or lacks an array, or the two files have different numbers of nodes.

    Examples:
        With three nodes in place of the real files:

        >>> import tempfile
        >>> import numpy as np
        >>> from lightning_distpart.graph import read_reddit
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/reddit_data.npz", feature=np.ones((3, 2)), label=[0, 1, 0], node_types=[1, 2, 3])
        ...     np.savez(f"{folder}/reddit_graph.npz", row=[0, 1], col=[1, 0], shape=[3, 3])
        ...     read_reddit(folder)
        Graph(num_nodes=3, num_edges=2, features=(3, 2), labels=(3,), splits={'train': 1, 'val': 1, 'test': 1})
    """
    path = Path(path)
    if (path / _WITH_MASK).is_file():
        path /= _WITH_MASK
    if path.name in _DGL_GRAPHS:
        return _read_dgl(path)
    if path.is_file() and path.name != _DGL_DATA:
        return _read_with_mask(path)
    folder = path.parent if path.name == _DGL_DATA else path
    plain, with_self_loops = (folder / name for name in _DGL_GRAPHS)
    return _read_dgl(with_self_loops if with_self_loops.is_file() and not plain.is_file() else plain)


def _read_dgl(graph: Path) -> Graph:
    features, labels, kinds = read_arrays(
        graph.with_name(_DGL_DATA), feature=np.float32, label=np.int64, node_types=np.int64
    )
    *edges, shape = read_arrays(graph, row=np.int32, col=np.int32, shape=np.int64)
    if shape.tolist() != [len(features)] * 2:
        raise ValueError(
            f"{graph} has shape {shape}, but its data has {len(features)} nodes. Take both files from one release."
        )
    splits = {name: kinds == code for code, name in enumerate(USUAL_SPLITS, 1)}
    return Graph(edges, features=features, labels=_flat(labels), splits=splits)


def _read_with_mask(file: Path) -> Graph:
    indptr, indices, features, labels, *masks = read_arrays(
        file,
        adj_csr_indptr=np.int64,
        adj_csr_indices=np.int32,
        feat=np.float32,
        label=np.int64,
        **{f"{name}_mask": np.bool_ for name in USUAL_SPLITS},
    )
    splits = dict(zip(USUAL_SPLITS, masks, strict=True))
    return Graph.from_csr(indptr, indices, features=features, labels=_flat(labels), splits=splits)


def read_arrays(file: Path, /, **dtypes: DTypeLike) -> list[NDArray[Any]]:
    """Return the named arrays of an ``.npz`` file, each cast to its dtype."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    if not zipfile.is_zipfile(file):
        raise ValueError(f"{file} is not an .npz archive, or is cut short. Write or fetch it again.")
    with np.load(file) as archive:
        if missing := [name for name in dtypes if name not in archive.files]:
            raise ValueError(f"{file} lacks the arrays {missing}. It has {archive.files}.")
        return [_cast(archive, file, name, np.dtype(dtype)) for name, dtype in dtypes.items()]


def _cast(archive: Mapping[str, NDArray[Any]], file: Path, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        stored = archive[name]
        with np.errstate(invalid="ignore"):
            cast = stored.astype(dtype, copy=False)
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{name!r} in {file} is not a readable array of numbers ({error}).") from None
    if dtype.kind != "f" and not np.array_equal(cast, stored):
        raise ValueError(f"{name!r} in {file} holds {stored[cast != stored][0]}, which is not a valid {dtype}.")
    return cast


def _flat(labels: NDArray[Any]) -> NDArray[Any]:
    return labels[:, 0] if labels.shape[1:] == (1,) else labels
