"""`Graph`: edges grouped by their target, with the nodes' rows. `arrays` checks them, and `folders` saves them."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.arguments import flag, whole_number
from lightning_distpart.graph import folders
from lightning_distpart.graph.arrays import (
    EDGE_FIELD,
    FIELDS,
    MAX_NODES,
    NODE_FIELD,
    NodeIds,
    Numbers,
    as_array,
    as_fields,
    as_integers,
    as_node_ids,
    as_rows,
    group_by_target,
    require_ids_below,
)
from lightning_distpart.order.keys import Ints

USUAL_SPLITS = ("train", "val", "test")
_SPLIT = "splits/"


class Graph:
    """A graph of directed edges, with features and labels for the nodes.

    Give it to `Neighbors` to train on it. An undirected graph lists each edge both ways. To let all ranks and workers
    of a host share one copy, `save` it once and `open` it in each.

    Args:
        edge_index: Node ids of shape ``(2, edges)``, as a list, array or tensor: the sources, then the targets. A node
            aggregates from the sources of its edges.
        num_nodes: The number of nodes, below ``2**31``. It defaults to the rows of ``features`` or ``labels``, or else
            to the largest id plus one.
        features: A row of numbers for each node. They keep their dtype, except that bfloat16 becomes float32. They are
            not copied unless they must be converted.
        labels: A label or a row of labels for each node. Integers become int64. They too are not copied unless they
            must be converted.
        splits: A dict from a name, such as ``"train"``, to a set of nodes as ids or a mask. They are saved with the
            graph.
        node_fields: A dict from a name to one more array with a row for each node. A batch has its nodes' rows as an
            attribute of that name.
        edge_fields: The same for arrays with a row for each edge of ``edge_index``, such as ``edge_weight``.

    Attributes:
        splits: A dict from each split's name to an array of its node ids.

    Raises:
        TypeError: If ``edge_index`` does not hold integers, another array does not hold numbers, or ``splits`` is not a
            dict by name.
        ValueError: If ``edge_index`` has the wrong shape, an id is out of range, a split holds a node twice, or the
            features, labels or a mask do not have a row for each node.

    Examples:
        >>> from lightning_distpart.graph import Graph
        >>> graph = Graph([[0, 2, 1], [1, 1, 2]], splits={"train": [True, False, True]})
        >>> graph.in_neighbors(1).tolist(), graph.splits["train"].tolist()
        ([0, 2], [0, 2])
    """

    splits: dict[str, Ints]
    _starts: Ints
    _sources: NodeIds
    _fields: Mapping[str, NDArray[Any]] = {}
    """By their names in a folder. The rows for edges are in the order of ``_sources``."""
    _opened: tuple[Path, str, dict[str, NDArray[Any] | None]] | None = None
    """The folder, the digest of its contents, and the mapped arrays."""

    def __init__(
        self,
        edge_index: Numbers,
        *,
        num_nodes: int | None = None,
        features: Numbers | None = None,
        labels: Numbers | None = None,
        splits: Mapping[str, Numbers] | None = None,
        node_fields: Mapping[str, Numbers] | None = None,
        edge_fields: Mapping[str, Numbers] | None = None,
    ) -> None:
        if hasattr(edge_index, "edge_index"):
            raise TypeError("Expected an edge_index, but got a whole graph. Use Graph.from_pyg(data).")
        edges = as_integers("edge_index", edge_index)
        if edges.ndim != 2 or len(edges) != 2:
            raise ValueError(f"edge_index has shape {edges.shape}, not (2, edges). Pass edge_index.T if it has pairs.")
        features = as_rows("features", features)
        labels = as_rows("labels", labels)
        if num_nodes is None:
            rows = labels if features is None else features
            named_by_edges = int(edges.max()) + 1 if edges.size else 0
            num_nodes = named_by_edges if rows is None else len(rows)
        num_nodes = _node_count(num_nodes)
        require_ids_below("edge_index", edges, num_nodes)
        self._starts, self._sources = group_by_target(edges, num_nodes)
        self._hold_nodes(features, labels, splits)
        self._fields = as_fields(NODE_FIELD, node_fields or {}, num_nodes)
        if edge_fields:
            order = np.lexsort(edges)
            of_edges = as_fields(EDGE_FIELD, edge_fields, self.num_edges)
            self._fields |= {name: rows[order] for name, rows in of_edges.items()}

    @classmethod
    def from_csr(
        cls,
        indptr: Numbers,
        indices: Numbers,
        *,
        features: Numbers | None = None,
        labels: Numbers | None = None,
        splits: Mapping[str, Numbers] | None = None,
    ) -> "Graph":
        """Build a graph from an adjacency matrix in compressed sparse row (CSR) form.

        Node ``i`` aggregates from ``indices[indptr[i]:indptr[i + 1]]``, as row ``i`` does in ``A @ X``.

        Args:
            indptr: Where each node's neighbours start in ``indices``, and then the number of edges.
            indices: The ids of the neighbours, node after node.
            features: A row of numbers for each node.
            labels: A label or a row of labels for each node.
            splits: A dict from a name to a set of nodes, as ids or a mask.

        Returns:
            The graph.

        Raises:
            TypeError: If ``indptr`` or ``indices`` does not hold integers.
            ValueError: If ``indptr`` falls or does not run from 0 to the number of edges, an id is out of range, or the
                features, labels or splits do not fit the nodes.

        Examples:
            >>> from lightning_distpart.graph import Graph
            >>> Graph.from_csr([0, 2, 3, 3], [1, 2, 0]).in_neighbors(0).tolist()
            [1, 2]
        """
        starts = as_integers("indptr", indptr).astype(np.int64)
        sources = as_integers("indices", indices)
        if starts.ndim != 1 or sources.ndim != 1 or len(starts) < 2:
            raise ValueError(
                f"indptr has shape {starts.shape} and indices {sources.shape}, but they must be (nodes + 1,) and "
                "(edges,), with at least one node."
            )
        if starts[0] != 0 or starts[-1] != len(sources) or np.diff(starts).min() < 0:
            raise ValueError(f"indptr must run from 0 to the {len(sources)} indices and never fall, but is {starts}.")
        require_ids_below("indices", sources, _node_count(len(starts) - 1))
        graph = cls.__new__(cls)
        graph._starts = starts
        graph._sources = np.ascontiguousarray(sources, np.int32)
        graph._hold_nodes(features, labels, splits)
        return graph

    @classmethod
    def from_pyg(cls, data: Any) -> "Graph":
        """Build a graph from a PyTorch Geometric ``Data`` object.

        It takes ``edge_index``, ``x`` and ``y``. The masks ``train_mask``, ``val_mask`` and ``test_mask`` become the
        splits ``"train"``, ``"val"`` and ``"test"``. A mask with several columns gives ``"train 0"``, ``"train 1"`` and
        so on. Every other tensor with a row for each node or edge, such as ``edge_weight``, becomes a field.

        Args:
            data: One homogeneous graph, such as ``dataset[0]``.

        Returns:
            The graph.

        Raises:
            TypeError: If ``data`` is a whole dataset, or has no ``edge_index``.
        """
        is_dataset = hasattr(data, "transform") and hasattr(data, "indices")  # it forwards its graphs' attributes
        if is_dataset or getattr(data, "edge_index", None) is None:
            raise TypeError(
                f"Expected one Data with an edge_index, but got a {type(data).__name__}. Pass dataset[0] of a dataset, "
                "and to_homogeneous() of a HeteroData; give an adj_t's row pointers and columns to Graph.from_csr."
            )
        splits: dict[str, Numbers] = {}
        for name in USUAL_SPLITS:
            if (mask := getattr(data, f"{name}_mask", None)) is not None:
                columns = as_array(f"{name}_mask", mask).astype(bool).reshape(len(mask), -1).T
                for number, column in enumerate(columns):  # some data sets hold several splits side by side
                    splits[f"{name} {number}" if len(columns) > 1 else name] = column
        of_nodes = {}
        of_edges = {}
        for name, rows in data.to_dict().items():
            if name in ("x", "y", "edge_index") or not _has_rows_of_numbers(rows):
                continue
            if len(rows) == data.edge_index.shape[1] and ("edge" in name or len(rows) != data.num_nodes):
                of_edges[name] = rows
            elif len(rows) == data.num_nodes:
                of_nodes[name] = rows
        return cls(
            data.edge_index,
            num_nodes=data.num_nodes,
            features=data.x,
            labels=data.y,
            splits=splits,
            node_fields=of_nodes,
            edge_fields=of_edges,
        )

    @classmethod
    def open(cls, folder: str | os.PathLike[str], *, check_features: bool = False) -> "Graph":
        """Map a saved graph into memory. All processes on a host share the one copy, and it pickles as its path.

        It reads the edges, labels and splits once, to compare them with the digests that were saved.

        Args:
            folder: Where `save` wrote it.
            check_features: Whether to read and compare the features and the fields too.

        Returns:
            The graph. Its arrays are read-only.

        Raises:
            FileNotFoundError: If the folder holds no graph.
            ValueError: If the graph is damaged, or has a later format.

        Examples:
            >>> import tempfile
            >>> from lightning_distpart.graph import Graph
            >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ...     Graph([[0, 1], [1, 2]]).save(folder)
            ...     Graph.open(folder, check_features=True)
            Graph(num_nodes=3, num_edges=2)
        """
        path = Path(folder).resolve()
        saved = folders.read(path)
        folders.verify(path, saved, features=flag("check_features", check_features))
        return cls._mapping(path, saved)

    @classmethod
    def _mapping(cls, path: Path, saved: folders.SavedGraph) -> "Graph":
        arrays = saved.arrays
        graph = cls.__new__(cls)
        graph._starts = arrays["indptr"]
        graph._sources = arrays["indices"]
        graph._digest = saved.edges
        graph.features = arrays.get("features")
        graph.labels = arrays.get("labels")
        graph.splits = {name.removeprefix(_SPLIT): ids for name, ids in arrays.items() if name.startswith(_SPLIT)}
        graph._fields = {name: rows for name, rows in arrays.items() if name.startswith(FIELDS)}
        graph._opened = path, saved.contents, {"_features": graph.features, "_labels": graph.labels}
        return graph

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the graph for `open`, in place of any that is saved there.

        Call it on one rank, before the others open it, as in ``prepare_data``.

        Args:
            folder: Where to write the files. It is made if it does not exist.
        """
        arrays: dict[str, NDArray[Any] | None] = {"indptr": self._starts, "indices": self._sources}
        arrays |= {"features": self.features, "labels": self.labels, **self._fields}
        arrays |= {_SPLIT + name: as_node_ids(name, ids, self.num_nodes) for name, ids in self.splits.items()}
        folders.write(Path(folder), {name: array for name, array in arrays.items() if array is not None}, self._digest)

    @property
    def features(self) -> NDArray[Any] | None:
        """A NumPy array with a row of features for each node, or None. You can assign new ones."""
        return self._features

    @features.setter
    def features(self, values: Numbers | None) -> None:
        self._features = self._row_for_each_node("features", values)

    @property
    def labels(self) -> NDArray[Any] | None:
        """A NumPy array with a label or a row of labels for each node, or None. You can assign new ones."""
        return self._labels

    @labels.setter
    def labels(self, values: Numbers | None) -> None:
        self._labels = self._row_for_each_node("labels", values)

    @property
    def num_nodes(self) -> int:
        """The number of nodes. Their ids count from 0."""
        return len(self._starts) - 1

    @property
    def num_edges(self) -> int:
        """The number of directed edges."""
        return len(self._sources)

    def in_neighbors(self, node: int) -> Ints:
        """Return the nodes that a node aggregates from.

        Args:
            node: The node's id.

        Returns:
            An int64 array with the source of each edge that ends at the node.

        Raises:
            ValueError: If the graph has no such node.
        """
        node = whole_number("node", node, minimum=0, maximum=self.num_nodes - 1)
        return self._sources[self._starts[node] : self._starts[node + 1]].astype(np.int64)

    def __repr__(self) -> str:
        text = f"num_nodes={self.num_nodes}, num_edges={self.num_edges}"
        if self.features is not None:
            text += f", features={self.features.shape}"
        if self.labels is not None:
            text += f", labels={self.labels.shape}"
        if sizes := {name: len(ids) for name, ids in self.splits.items()}:
            text += f", splits={sizes}"
        return f"Graph({text})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self._opened is None:
            return super().__reduce_ex__(protocol)
        folder, contents, mapped = self._opened
        assigned = {name: vars(self)[name] for name, rows in mapped.items() if vars(self)[name] is not rows}
        return _reopen, (type(self), folder, contents), {**assigned, "splits": self.splits}

    @cached_property
    def _digest(self) -> str:
        """The digest of the edges, by which ranks and checkpoints tell one graph from another."""
        return folders.digest_of_edges(self._starts, self._sources)

    def _hold_nodes(
        self, features: Numbers | None, labels: Numbers | None, splits: Mapping[str, Numbers] | None
    ) -> None:
        if splits is not None and not (isinstance(splits, Mapping) and all(isinstance(name, str) for name in splits)):
            raise TypeError(f"splits must be a dict from a name to ids or a mask, not {splits!r:.60}.")
        self.features = features
        self.labels = labels
        self.splits = {key: as_node_ids(f"splits[{key!r}]", ids, self.num_nodes) for key, ids in (splits or {}).items()}

    def _row_for_each_node(self, name: str, values: Numbers | None) -> NDArray[Any] | None:
        if (rows := as_rows(name, values)) is not None and len(rows) != self.num_nodes:
            raise ValueError(f"{name} has {len(rows)} rows, but the graph has {self.num_nodes} nodes. Give one each.")
        return rows


def _has_rows_of_numbers(value: Any) -> bool:
    is_numeric = torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return is_numeric and value.ndim > 0


def _node_count(num_nodes: object) -> int:
    return whole_number("num_nodes", num_nodes, minimum=1, maximum=MAX_NODES)


def _reopen(kind: type[Graph], folder: Path, contents: str) -> Graph:
    """The process that opened it has checked it, so each worker need not read it all again."""
    saved = folders.read(folder)
    if saved.contents != contents:
        raise ValueError(f"The graph in {folder} has been replaced since it was opened. Open it again.")
    return kind._mapping(folder, saved)
