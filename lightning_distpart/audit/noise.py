"""Whether the ranks' models draw the same noise, as in dropout."""

from collections.abc import Sequence

import torch

from lightning_distpart.audit.results import listed
from lightning_distpart.runtime.fingerprint import fingerprint


def generator_digests(device: torch.device) -> list[bytes]:
    """Of torch's generators that a model on this device may draw from."""
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        states.append(module.get_rng_state(device))  # type: ignore[union-attr]
    return list(map(fingerprint, states))


def same_noise(ranks: Sequence[tuple[int, Sequence[bytes]]]) -> str | None:
    """Each rank gives its data-parallel rank, and the states that its first step began to draw from."""
    alike: dict[tuple[bytes, ...], dict[int, int]] = {}
    for rank, (shard, drawn_from) in enumerate(ranks):
        if drawn_from:
            alike.setdefault(tuple(drawn_from), {}).setdefault(shard, rank)  # peers are meant to be alike
    if len(most := max(alike.values(), key=len, default={})) < 2:
        return None
    return (
        f"The models of ranks {listed(most.values())} draw the same noise, such as dropout masks, because their "
        "generators were seeded alike. seed_model=True on a PartitionedDataModule or PartitionedDDPStrategy gives each "
        "its own."
    )
