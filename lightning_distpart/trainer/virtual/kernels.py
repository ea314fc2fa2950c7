"""What equal bits need beside a fixed order: the same kernels. The package cannot choose those, so it says so."""

import os
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer

# Lightning's launcher sets it later, from the number of ranks.
_THREADS_ARE_FIXED = "OMP_NUM_THREADS" in os.environ


def kernels_of(trainer: Trainer) -> dict[str, str]:
    """Return what decides the kernels, as a checkpoint holds it."""
    kind = trainer.strategy.root_device.type
    kernels = {"the device type": kind, "torch's version": str(torch.__version__)}
    if kind == "cpu":
        kernels["the number of threads"] = str(torch.get_num_threads())
    return kernels


def kernel_notices(trainer: Trainer, saved: Mapping[str, str]) -> list[str]:
    """Return a line for each reason why this run's bits could differ from another's."""
    lines = []
    if trainer.strategy.root_device.type != "cpu":
        if not torch.are_deterministic_algorithms_enabled():
            lines.append("For the same bits in every run on a GPU, give the Trainer deterministic=True.")
    elif torch.get_num_threads() > 1 and not _THREADS_ARE_FIXED:
        lines.append(
            f"This process has {torch.get_num_threads()} threads, and another device count may have others. For the "
            "same bits on any, set the environment variable OMP_NUM_THREADS before Python starts."
        )
    now = kernels_of(trainer)
    if changes := [f"{name} was {was} and is {now[name]}" for name, was in saved.items() if now.get(name, was) != was]:
        lines.append(f"The resumed run may round otherwise than the unbroken one: {'; '.join(changes)}.")
    return lines
