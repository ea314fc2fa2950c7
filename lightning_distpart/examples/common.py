"""What the examples share: a command line, and an audited Trainer."""

import argparse
from typing import Any

import lightning as L
import torch

from lightning_distpart import PartitionAudit


def command_line(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """Return a parser with an option for each default, which gives its type. The description explains them."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"accelerator": "cpu", "devices": 2, **defaults}.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help=f"[{default}]")
    return parser


def make_trainer(options: argparse.Namespace, **arguments: Any) -> L.Trainer:
    """By default it is audited, and writes no logs and no checkpoints."""
    defaults: dict[str, Any] = {"callbacks": [PartitionAudit()], "logger": False, "enable_checkpointing": False}
    return L.Trainer(accelerator=options.accelerator, devices=options.devices, strategy="ddp", **defaults | arguments)


def leave_other_ranks(trainer: L.Trainer) -> None:
    """End all ranks but the first, which goes on to print the results."""
    torch.distributed.destroy_process_group()  # gloo's threads can abort an exit that follows a collective
    if not trainer.is_global_zero:
        raise SystemExit
