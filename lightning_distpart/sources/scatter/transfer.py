"""Sending each rank its part of a dataset, in chunks of bounded size. `Scattered` and `distribute` both use it.

A dataset that is made of tensors alone goes as rows, straight into the receiver's tensors. Any other goes as pickles,
which `packing` makes. Each chunk follows a header with its number of samples and bytes.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset
from tqdm.auto import tqdm

from lightning_distpart.data.datasets import beneath_subsets, subset_indices
from lightning_distpart.distributed.activity import Activity
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.watching import brief_watch
from lightning_distpart.errors import error_text
from lightning_distpart.order.keys import Ints, int_range
from lightning_distpart.order.steps import Layout, share
from lightning_distpart.sources.columns import indexable_length
from lightning_distpart.sources.partition import partition_order
from lightning_distpart.sources.scatter.packing import CHUNK_BYTES, Chunk, is_dense, packed, unpack
from lightning_distpart.workers.fetch import plain_tensors

_SECONDS_BEFORE_PROGRESS = 2.0


class Manifest(NamedTuple):
    """What the source tells all ranks of its dataset, so that they can make room for their parts."""

    size: int
    columns: list[tuple[torch.dtype, torch.Size]]
    """Each tensor's type and the shape of a row. It is empty unless the dataset is made of tensors alone."""
    is_one_tensor: bool


class Samples(Dataset[Any]):
    """A rank's part of a dataset that is not made of tensors alone."""

    def __init__(self, samples: list[object]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index]


def scatter(
    team: Team, load: Callable[[], object], part: int, *, src: int, seed: int, num_parts: int
) -> tuple[Any, int]:
    """Return this rank's part, with its ``original_indices``, and the whole's size. Peers ask for the same part."""
    if not team.can_send:
        raise ValueError(
            "Scattering data needs a torch.distributed process group, and this strategy has none. Give every rank the "
            "whole dataset, or use Stream.from_shards."
        )
    with brief_watch(alone=team.is_alone), Activity("sending or receiving a scattered dataset"):
        parts_of_ranks = team.gather(part)
        dataset: Any = None
        manifest: Any = None
        with team.failing_together():
            if team.rank == src:
                with Activity("in Scattered's load"):
                    dataset = load()
                manifest = _manifest_of(dataset, num_parts)
        manifest = team.from_first(manifest, src=src)
        indices_of = partial(_indices_of_part, manifest.size, num_parts, seed)
        indices = indices_of(part)
        failure = None
        mine: Any = None
        try:
            if team.rank == src:
                mine = _send_parts(team, dataset, manifest, parts_of_ranks, indices_of)
            else:
                mine = _receive(team, src, manifest, len(indices))
        except Exception as error:
            failure = error
        team.wait_for_all()
        team.raise_first(failure)
    mine.original_indices = indices
    return mine, manifest.size


def _indices_of_part(size: int, num_parts: int, seed: int, part: int) -> Ints:
    """Return the indices that `partition_dataset` gives a part, without working out the other parts."""
    positions = share(Layout(part, num_parts, 1), 0, size)
    return partition_order(size, seed)(int_range(positions.start, positions.stop))


def _manifest_of(dataset: object, parts: int) -> Manifest:
    size = indexable_length(dataset)
    if size < parts:
        raise ValueError(
            f"Cannot scatter {size} samples to {parts} ranks without leaving one idle. Use at most {size}."
        )
    leaf = beneath_subsets(dataset)
    tensors = plain_tensors(leaf)
    if tensors is None or not all(map(is_dense, tensors)):
        return Manifest(size, columns=[], is_one_tensor=False)
    if any(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "The dataset's tensors require gradients, which cannot follow them to other ranks. Detach them."
        )
    selected = subset_indices(dataset)
    for index in () if selected is None else (selected.min(), selected.max()):
        if not -len(leaf) <= index < len(leaf):
            raise IndexError(f"The Subset holds index {index}, out of the range of {len(leaf)} samples.")
    return Manifest(size, [(tensor.dtype, tensor.shape[1:]) for tensor in tensors], isinstance(leaf, torch.Tensor))


def _send_parts(
    team: Team, dataset: Any, manifest: Manifest, parts_of_ranks: list[int], indices_of: Callable[[int], Ints]
) -> Any:
    """Send the other ranks their parts, one part after another. Return the source's own."""
    own_part = parts_of_ranks[team.rank]
    receivers: dict[int, list[int]] = {}
    for rank, part in enumerate(parts_of_ranks):
        if rank != team.rank:
            receivers.setdefault(part, []).append(rank)
    try:
        # Its own part first, so that a fault there does not wait for the whole transfer.
        if manifest.columns or type(beneath_subsets(dataset)) is np.ndarray:
            mine: Any = Subset(dataset, indices_of(own_part))  # type: ignore[arg-type]
        else:  # copied as the others are, because a dataset may fill one buffer again and again
            chunks = packed(_read(dataset, indices_of(own_part)))
            mine = Samples([sample for count, (chunk,) in chunks for sample in unpack(chunk, count)])
        total = len(mine) * len(receivers)  # parts differ by one sample at most
        with tqdm(total=total, desc="Sending", unit="sample", delay=_SECONDS_BEFORE_PROGRESS) as progress:
            for part, ranks in list(receivers.items()):
                indices = indices_of(part)
                if manifest.columns:
                    chunks = _rows(dataset, indices)
                elif part == own_part:  # for the source's peers, which need no second read
                    chunks = packed(zip(indices, mine, strict=False))
                else:
                    chunks = packed(_read(dataset, indices))
                for count, tensors in chunks:
                    for rank in ranks:
                        team.send([_header(count, tensors[0].numel()), *tensors], rank)()
                    progress.update(count)
                del receivers[part]
        return mine
    finally:
        for rank in itertools.chain(*receivers.values()):  # a header of no samples calls the transfer off
            team.send([_header(0, 0)], rank)()


def _header(samples: int, length: int) -> torch.Tensor:
    return torch.tensor([samples, length], device="cpu")


def _rows(dataset: Any, indices: Ints) -> Iterator[Chunk]:
    tensors = plain_tensors(beneath_subsets(dataset)) or ()
    if (selected := subset_indices(dataset)) is not None:
        indices = selected[indices].astype(np.int64)
    row_bytes = sum(tensor[0].nbytes for tensor in tensors)
    for rows in torch.from_numpy(indices).split(CHUNK_BYTES // max(row_bytes, 8) or 1):
        yield len(rows), [tensor[rows].cpu().contiguous() for tensor in tensors]


def _read(dataset: Any, indices: Ints) -> Iterator[tuple[int, object]]:
    for index in map(int, indices):
        try:
            yield index, dataset[index]
        except Exception as error:
            raise RuntimeError(f"Sample {index} cannot be read: {error_text(error)}") from error


def _receive(team: Team, src: int, manifest: Manifest, size: int) -> Dataset[Any] | None:
    """Return this rank's part, or None if the source calls the transfer off."""
    columns = [torch.empty(size, *shape, dtype=dtype, device="cpu") for dtype, shape in manifest.columns]
    samples: list[object] = []
    failure = None
    done = 0
    while done < size:
        team.receive([header := _header(0, 0)], src)
        count, length = header.tolist()
        if not count:
            return None
        if columns:
            team.receive([column[done : done + count] for column in columns], src)
        else:
            team.receive([chunk := torch.empty(length, dtype=torch.uint8, device="cpu")], src)
            try:
                samples += unpack(chunk, count)
            except Exception as error:  # the rest is taken all the same, or the source would wait for ever
                failure = failure or error
        done += count
    if failure is not None:
        raise TypeError(f"Rank {team.rank} cannot rebuild a sample: {error_text(failure)}") from failure
    if not columns:
        return Samples(samples)
    return Subset(columns[0], range(size)) if manifest.is_one_tensor else TensorDataset(*columns)  # type: ignore[arg-type]
