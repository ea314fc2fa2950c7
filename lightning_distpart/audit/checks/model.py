"""Checks of the ranks' models: whether their weights are still the same, and whether they draw the same noise."""

import math
from collections.abc import Sequence

import torch

from lightning_distpart.audit.results import PASSED, Verdict, warning
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.seeding.generators import accelerator_state

_CHUNK = 2**20  # values


def checksum(parameter: torch.Tensor) -> list[float]:
    """Return the sum of the finite values, that of their magnitudes, and the count of the others."""
    return _sums(parameter.detach()).tolist()


def _sums(values: torch.Tensor) -> torch.Tensor:
    """A large tensor is taken in halves, which are views. To flatten it would copy one that is not contiguous."""
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.numel() > _CHUNK:
        first, second = values.chunk(2, values.shape.index(max(values.shape)))
        return _sums(first) + _sums(second)
    finite = values.double().nan_to_num(0, 0, 0)
    return torch.stack([finite.sum(), finite.abs().sum(), (finite != values).sum()])


def check_replicas(ranks: Sequence[dict[str, list[float]]]) -> Verdict:
    """Compare each parameter's sum, within a tolerance that is set by the sum of its magnitudes."""
    for rank, theirs in enumerate(ranks):
        for name, first in ranks[0].items():
            _, magnitude, not_finite = first
            other = theirs.get(name)
            if not other or other[-1] != not_finite or math.dist(first, other) > 1e-6 * magnitude:
                return warning(
                    f"The model's replicas have drifted apart: {name} differs between ranks 0 and {rank}, or is NaN or "
                    "infinite on one of them. Something changes it outside DDP's reduced gradients, or the ranks' "
                    "optimisers differ."
                )
    return PASSED


def generator_digests(device: torch.device) -> list[bytes]:
    """Digest the states of torch's generators that a model on this device may draw from."""
    return [fingerprint(state) for state in (torch.get_rng_state(), accelerator_state(device))]


def same_noise(ranks: Sequence[tuple[int, Sequence[bytes] | None]]) -> tuple[str, ...]:
    """Return a note if ranks draw alike. Each gives its data-parallel rank, and the states that it first drew from."""
    states = [tuple(drawn_from) for drawn_from in dict(ranks).values() if drawn_from]  # peers are meant to be alike
    if len(set(states)) == len(states):
        return ()
    return (
        "The models of several ranks draw the same noise, such as dropout masks, because their generators were seeded "
        "alike. seed_model=True on a PartitionedDataModule or PartitionedDDPStrategy gives each its own.",
    )
