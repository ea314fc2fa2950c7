"""Whether the ranks' copies of the model are still the same."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_distpart.audit.results import PASSED, Verdict, warning

_CHUNK = 2**20  # values


class Checksum(NamedTuple):
    """Of one parameter. The sums are of its finite values, since a NaN would hide every difference."""

    total: float
    magnitude: float
    not_finite: float


def checksum(parameter: torch.Tensor) -> Checksum:
    values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
    sums = torch.zeros(3, dtype=torch.float64, device=values.device)
    for chunk in _chunks(values):
        chunk = chunk.double()
        finite = chunk.nan_to_num(0, 0, 0)
        sums += torch.stack([finite.sum(), finite.abs().sum(), (finite != chunk).sum()])
    return Checksum(*sums.tolist())


def check_replicas(ranks: Sequence[dict[str, Checksum]]) -> Verdict:
    """Compare each parameter's sum, within a tolerance that is set by the sum of its magnitudes."""
    for rank, theirs in enumerate(ranks):
        for name, first in ranks[0].items():
            other = theirs.get(name)
            if other is not None and other.not_finite != first.not_finite:
                worse, better = (rank, 0) if other.not_finite > first.not_finite else (0, rank)
                return warning(
                    f"The model's replicas have drifted apart: {name} is NaN or infinite on rank {worse}, where it is "
                    f"not on rank {better}.",
                    "Something changes it outside DDP's reduced gradients.",
                )
            if other is None or not _are_close(first, other):
                return warning(
                    f"The model's replicas have drifted apart: {name} differs between ranks 0 and {rank}.",
                    "Something changes it outside DDP's reduced gradients, or the ranks' optimisers differ.",
                )
    return PASSED


def _are_close(first: Checksum, other: Checksum) -> bool:
    return max(abs(first.total - other.total), abs(first.magnitude - other.magnitude)) <= 1e-6 * first.magnitude


def _chunks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield small views. To flatten the tensor would copy one that is not contiguous."""
    if values.numel() <= _CHUNK:
        yield values
        return
    longest = values.shape.index(max(values.shape))
    for half in values.chunk(2, longest):
        yield from _chunks(half)
