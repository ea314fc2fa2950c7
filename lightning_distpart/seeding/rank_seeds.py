"""Whether the user has seeded the ranks, and whether alike. That decides a run's seed, and a presplit stream's."""

import os

import torch

from lightning_distpart.distributed.agreement import Team

_MOST_GIVEN_SEED = 2**40  # torch starts from a random seed of 53 bits or more


def are_seeded_apart(team: Team) -> bool:
    """Ranks that were never seeded do not count: a stream that shuffles and then takes its share needs them alike.

    This goes by the seeds, not by the generators' states, so that a resumed run finds the same.
    """
    given = os.environ.get("PL_GLOBAL_SEED"), given_torch_seed()
    return not team.all_equal(given)


def given_torch_seed() -> int | None:
    """Return what the user gave to ``torch.manual_seed``, if anything."""
    return seed if (seed := torch.initial_seed()) < _MOST_GIVEN_SEED else None
