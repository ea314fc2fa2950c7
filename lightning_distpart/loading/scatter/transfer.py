"""Sending each rank its part of a dataset, in bounded chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset
from tqdm.auto import tqdm

from lightning_distpart.loading.agreement import Team
from lightning_distpart.loading.fetch import plain_tensors
from lightning_distpart.loading.scatter.packing import Packer, is_dense, unpack
from lightning_distpart.order.keys import Ints
from lightning_distpart.sources.base import indexable_length
from lightning_distpart.sources.partition import part_positions, partition_order, require_parts
from lightning_distpart.sources.wrappers import beneath_subsets, subset_indices

_CHUNK_BYTES = 2**23
_SECONDS_BEFORE_PROGRESS = 2.0


@dataclass(frozen=True)
class Manifest:
    size: int
    columns: list[tuple[torch.dtype, tuple[int, ...]]] | None
    """Each tensor's type and the shape of a row, if the dataset is made of tensors alone."""
    is_one_tensor: bool

    @property
    def rows_in_a_chunk(self) -> int:
        row_bytes = sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in self.columns or ())
        return max(_CHUNK_BYTES // max(row_bytes, 8), 1)


class Samples(Dataset[Any]):
    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index]


def scatter(team: Team, load: Callable[[], Any], *, src: int, part: int, seed: int) -> tuple[Any, int]:
    """Return this rank's part, with its ``original_indices``, and the whole's size. Peers ask for the same part."""
    parts_of_ranks = team.gather(part)
    dataset = manifest = None
    with team.failing_together():
        if team.rank == src:
            dataset = load()
            manifest = _manifest_of(dataset, max(parts_of_ranks) + 1)
    manifest = team.gather(manifest)[src]
    assert manifest is not None
    order = partition_order(manifest.size, seed)
    runs = part_positions(manifest.size, max(parts_of_ranks) + 1)
    indices = order(np.arange(runs[part].start, runs[part].stop))
    failure, mine = None, None
    try:
        if team.rank == src:
            mine = _Sender(team, dataset, manifest, parts_of_ranks).send_all(order, runs, indices)
        else:
            mine = _receive(team, src, manifest, len(indices))
    except Exception as error:
        failure = error
    team.wait_for_all()
    team.raise_first(failure)
    mine.original_indices = indices  # type: ignore[union-attr]
    return mine, manifest.size


def _manifest_of(dataset: Any, parts: int) -> Manifest:
    size, leaf = indexable_length(dataset), beneath_subsets(dataset)
    require_parts(size, parts)
    tensors = plain_tensors(leaf)
    if tensors is None or not all(map(is_dense, tensors)):
        return Manifest(size, None, False)
    return Manifest(size, [(t.dtype, tuple(t.shape[1:])) for t in tensors], isinstance(leaf, torch.Tensor))


class _Sender:
    """Each chunk follows a header of its samples and bytes. A header of no samples calls the transfer off."""

    def __init__(self, team: Team, dataset: Any, manifest: Manifest, parts_of_ranks: Sequence[int]) -> None:
        self._team, self._dataset, self._manifest = team, dataset, manifest
        self._waiting = {rank: part for rank, part in enumerate(parts_of_ranks) if rank != team.rank}
        self._own_part = parts_of_ranks[team.rank]
        self._selected = subset_indices(dataset)

    def send_all(self, order: Callable[[Ints], Ints], runs: list[range], own_indices: Ints) -> Any:
        total = sum(len(runs[part]) for part in set(self._waiting.values()))
        try:
            # Its own part first, so that a fault there does not wait for the whole transfer.
            tensors = self._manifest.columns is not None
            mine: Any = Subset(self._dataset, own_indices) if tensors else Samples(list(self._own_samples(own_indices)))  # type: ignore[arg-type]
            with tqdm(total=total, desc="Sending", unit="sample", delay=_SECONDS_BEFORE_PROGRESS) as progress:
                for part in sorted(set(self._waiting.values())):
                    indices = order(np.arange(runs[part].start, runs[part].stop))
                    if tensors:
                        chunks = self._rows(indices)
                    else:
                        own = part == self._own_part
                        chunks = self._packed(indices, iter(mine) if own else self._read(indices))
                    self._send(part, chunks, progress)
            return mine
        finally:
            for rank in self._waiting:
                self._team.send([torch.zeros(2, dtype=torch.int64)], rank)()

    def _send(self, part: int, chunks: Iterator[tuple[int, list[torch.Tensor]]], progress: Any) -> None:
        ranks = [rank for rank, theirs in self._waiting.items() if theirs == part]
        under_way: list[Callable[[], None]] = []
        try:
            for count, tensors in chunks:  # the next chunk is made while this one travels
                message = [torch.tensor([count, tensors[0].numel()], device="cpu"), *tensors]
                while under_way:
                    under_way.pop()()
                under_way = [self._team.send(message, rank) for rank in ranks]
                progress.update(count)
        finally:
            while under_way:
                under_way.pop()()
        self._waiting = {rank: theirs for rank, theirs in self._waiting.items() if theirs != part}

    def _rows(self, indices: Ints) -> Iterator[tuple[int, list[torch.Tensor]]]:
        tensors = [tensor.detach() for tensor in plain_tensors(beneath_subsets(self._dataset)) or ()]
        numbers = indices if self._selected is None else self._selected[indices]
        rows = torch.from_numpy(numbers + len(tensors[0]) * (numbers < 0))
        step = min(self._manifest.rows_in_a_chunk, len(rows))
        buffers = cycle([[t.new_empty((step, *t.shape[1:])) for t in tensors] for _ in range(2)])
        for chosen, spare in zip(rows.split(step), buffers, strict=False):
            pairs = zip(tensors, spare, strict=True)
            yield (
                len(chosen),
                [torch.index_select(t, 0, chosen.to(t.device), out=b[: len(chosen)]).cpu() for t, b in pairs],
            )

    def _own_samples(self, indices: Ints) -> Iterator[Any]:
        """Keep what a list holds. Anything else may reuse a buffer, so it takes the same way as the others' samples."""
        if type(beneath_subsets(self._dataset)) in (list, tuple):
            yield from self._read(indices)
            return
        for count, (chunk,) in self._packed(indices, self._read(indices)):
            yield from unpack(chunk, count)

    def _read(self, indices: Ints) -> Iterator[Any]:
        for index in map(int, indices):
            try:
                yield self._dataset[index]
            except Exception as error:
                raise RuntimeError(f"Sample {index} cannot be read: {type(error).__name__}: {error}") from error

    def _packed(self, indices: Ints, samples: Iterator[Any]) -> Iterator[tuple[int, list[torch.Tensor]]]:
        packer, count = Packer(), 0
        for done, (index, sample) in enumerate(zip(indices, samples, strict=False), 1):
            try:
                packer.add(sample)
            except Exception as error:
                raise TypeError(
                    f"Sample {index} cannot be sent: {error}. Make samples of tensors and other picklable values."
                ) from error
            count += 1
            if packer.packed.tell() >= _CHUNK_BYTES or done == len(indices):
                yield count, [torch.frombuffer(packer.packed.getbuffer(), dtype=torch.uint8)]
                packer, count = Packer(), 0


def _receive(team: Team, src: int, manifest: Manifest, size: int) -> Any:
    columns = [torch.empty((size, *shape), dtype=dtype, device="cpu") for dtype, shape in manifest.columns or ()]
    samples, failure, done = list[Any](), None, 0
    while done < size:
        team.receive([header := torch.empty(2, dtype=torch.int64, device="cpu")], src)
        count, length = header.tolist()
        if not count:
            return None
        targets = [column[done : done + count] for column in columns]
        team.receive(targets := targets or [torch.empty(length, dtype=torch.uint8, device="cpu")], src)
        done += count
        try:
            samples += [] if columns or failure else unpack(targets[0], count)
        except Exception as error:  # the rest is taken all the same, or the source would wait for ever
            failure = error
    if failure is not None:
        raise TypeError(f"Rank {team.rank} cannot rebuild a sample: {type(failure).__name__}: {failure}") from failure
    if not columns:
        return Samples(samples)
    return Subset(columns[0], range(size)) if manifest.is_one_tensor else TensorDataset(*columns)  # type: ignore[arg-type]
