"""Sending a model and the parts of a dataset from one rank."""

from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_distpart.arguments import whole_number
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.sources.scatter.packing import is_dense, raw_bytes
from lightning_distpart.sources.scatter.transfer import scatter


def distribute(model: torch.nn.Module | None, dataset: object, *, src: int = 0, seed: int = 0) -> Dataset[Any]:
    """Copy one rank's model to all ranks, and give each rank its part of that rank's dataset.

    Use it without a Trainer, when only one rank has the data. In a Trainer, use `Scattered`. Call it on every rank of
    the process group. Without a process group, the one part is the whole dataset. An error on one rank is raised on
    all.

    Args:
        model: This rank's model, whose parameters and buffers are overwritten in place with those on ``src``. Pass None
            on all ranks to send data alone.
        dataset: A map-style dataset on ``src``, and None on every other rank. Its samples must be picklable.
        src: The rank that has the data and the weights. It must be the same on all ranks.
        seed: The seed that decides which samples go into which part. It must be the same on all ranks.

    Returns:
        This rank's part as a ``Dataset``, with the samples' indices in the whole as its ``original_indices``. The parts
            are those of `partition_dataset`.

    Raises:
        TypeError: If ``model`` is not a ``Module`` or None, or a sample cannot be pickled.
        ValueError: If ``src`` is not a rank, the dataset is missing on ``src`` or given elsewhere, there are fewer
            samples than ranks, or a parameter is lazy, sparse or on the meta device.
        RankMismatchError: If ``src``, ``seed``, or the names, shapes or dtypes of the models' tensors differ between
            ranks.
        RuntimeError: If a sample cannot be read.

    Examples:
        >>> import torch
        >>> from lightning_distpart import distribute
        >>> texts = ["a", "b", "c"]  # None on the ranks other than 0
        >>> part = distribute(torch.nn.Linear(4, 1), texts)
        >>> sorted(part)
        ['a', 'b', 'c']
        >>> list(part) == [texts[index] for index in part.original_indices]
        True
    """
    team = Team.everyone()
    with team.failing_together():
        if whole_number("src", src, minimum=0) >= team.size:
            raise ValueError(f"src={src} is not a rank: there are {team.size}.")
        if (dataset is None) == (team.rank == src):
            raise ValueError(
                f"Pass the dataset on rank {src}, the source, and None elsewhere, where one would be ignored. "
                f"Rank {team.rank} passed a {type(dataset).__name__}."
            )
        tensors = _tensors_of(model)
        seed = whole_number("seed", seed)
    shapes = {name: f"{tuple(tensor.shape)} of {tensor.dtype}" for name, tensor in tensors.items()}
    facts = {"distribute's src and seed": (src, seed), **shapes}
    remedy = "Pass the same on every rank. Build the same model on every rank, or pass None on all."
    team.require_agreement("distribute's arguments", facts, remedy)
    if team.size > 1:
        _broadcast(team, tensors, src)
    part, _ = scatter(team, lambda: dataset, team.rank, src=src, seed=seed, num_parts=team.size)
    return part


def _broadcast(team: Team, tensors: dict[str, torch.Tensor], src: int) -> None:
    """A rank that cannot take one tensor still joins the broadcasts of the rest, or the others would wait for ever."""
    failure = None
    for name, tensor in tensors.items():
        own = raw_bytes(tensor.cpu())
        wanted = torch.from_numpy(team.from_first(own.numpy(), src=src))
        try:
            if not wanted.equal(own):  # an expanded tensor cannot be written to, and usually need not be
                tensor.copy_(wanted.view(tensor.dtype).view(tensor.shape))
        except RuntimeError as error:
            failure = failure or ValueError(f"{name} cannot take the source's values on rank {team.rank}: {error}")
    team.raise_first(failure)


def _tensors_of(model: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    if model is None:
        return {}
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a Module or None, not a {type(model).__name__}. The dataset comes second.")
    tensors = dict(sorted([*model.named_parameters(), *model.named_buffers()]))  # no name comes twice
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or not is_dense(tensor):
            raise ValueError(f"{name} is lazy, sparse or on the meta device. Make it a dense tensor before distribute.")
    return {name: tensor.detach() for name, tensor in tensors.items()}
