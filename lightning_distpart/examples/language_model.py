"""Pre-trains a small GPT on a weighted mixture of text, with the same result on any count up to --virtual-devices.

Each folder is a domain, whose files are those that match --pattern at any depth. --weights has a number for each, and
they are equal by default. Without folders, it trains on Python's own source code and help topics, at 3 to 1.

Stop it at any time. Run it again, with any device count, and it goes on from the checkpoint in --output until the
optimiser step --steps.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.nn.functional import cross_entropy

from lightning_distpart import MultiTask, Packed, PartitionAudit, PartitionedDataModule, Stream, token_weight
from lightning_distpart.examples.common import command_line, leave_other_ranks, make_trainer
from lightning_distpart.examples.gpt import END_OF_TEXT, GPT

CORPORA = Path("runs/corpora")
CONTEXT = 128
GLOBAL_BATCH_SIZE = 32
SHUFFLE_BUFFER = 256
STEPS_PER_EPOCH = 100
CHECKPOINT_STEPS = 20
WARM_UP_STEPS = 20
HOLD_OUT_EVERY = 20


def write_corpora() -> list[Path]:
    """Write the paragraphs of Python's own source code and help topics as JSON Lines, unless they are there."""
    code = [path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("*.py"))]
    corpora = {CORPORA / "code": code, CORPORA / "prose": [topics[topic] for topic in sorted(topics)]}
    for folder, texts in corpora.items():
        folder.mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(texts):
            if not (path := folder / f"{number:03}.jsonl").exists():
                path.write_text("\n".join(json.dumps(part) for part in text.split("\n\n") if part.strip()))
    return list(corpora)


def tokenise(document: str) -> dict[str, list[int]]:
    tokens = [*document.encode(), END_OF_TEXT]
    return {"input_ids": tokens, "labels": tokens}


def make_data(options: argparse.Namespace) -> PartitionedDataModule:
    train = {}
    val = {}
    read = partial(Stream.from_files, format="text" if options.folders else None, transform=tokenise)
    for name, files in options.files.items():
        held_out = files[::HOLD_OUT_EVERY]
        train[name] = Packed(read(list(set(files) - set(held_out)), shuffle_buffer=SHUFFLE_BUFFER), CONTEXT)
        val[name] = Packed(read(held_out), CONTEXT)
    return PartitionedDataModule(
        train=MultiTask(train, weights=options.weights, steps_per_epoch=STEPS_PER_EPOCH, mix="sample"),
        val=val,
        global_batch_size=GLOBAL_BATCH_SIZE,
        virtual_devices=options.virtual_devices,
    )


class LanguageModel(L.LightningModule):
    """Every loss is a mean over tokens, so it does not depend on how the rows are divided among devices."""

    def __init__(self, domains: list[str]) -> None:
        super().__init__()
        self.domains = domains
        self.gpt = GPT(CONTEXT)

    def loss(self, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, int]:
        """Return the mean loss and the number of tokens. Packed labels padding and each document's start as -100."""
        logits = self.gpt(batch)[:, :-1]
        labels = batch["labels"][:, 1:]
        tokens = int((labels != -100).sum())
        return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / max(tokens, 1), tokens

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss, tokens = self.loss(batch["batch"])
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss * token_weight(tokens)

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        loss, tokens = self.loss(batch)
        name = f"val_loss/{self.domains[dataloader_idx]}"
        self.log(name, loss, batch_size=tokens, add_dataloader_idx=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["domains"] = self.domains

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["domains"] != self.domains:
            raise ValueError(f"The saved run is on {checkpoint['domains']}, not {self.domains}. Give another --output.")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


def parse_options() -> argparse.Namespace:
    parser = command_line(__doc__, pattern="*.txt", virtual_devices=4, steps=300, output=Path("runs/language_model"))
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--weights", nargs="+", type=float)
    options = parser.parse_args()
    options.weights = options.weights or [1] * len(options.folders) or [3, 1]
    pattern = options.pattern if options.folders else "*"
    options.files = {}
    for folder in map(Path.resolve, options.folders or write_corpora()):
        files = sorted(path for path in folder.rglob(pattern) if path.is_file() and path.stat().st_size)
        if len(files) < 2 or folder.name in options.files:
            parser.error(f"{folder} needs a name of its own, and 2 or more {pattern} files that are not empty.")
        options.files[folder.name] = files
    return options


def fit(options: argparse.Namespace, model: LanguageModel, data: Any, *callbacks: L.Callback) -> L.Trainer:
    checkpoints = ModelCheckpoint(
        options.output, "last", every_n_train_steps=CHECKPOINT_STEPS, enable_version_counter=False
    )
    trainer = make_trainer(
        options,
        enable_checkpointing=True,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        callbacks=[checkpoints, *callbacks],
        logger=CSVLogger(options.output, "logs", flush_logs_every_n_steps=1),
        log_every_n_steps=1,
    )
    last = options.output / "last.ckpt"
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    trainer.save_checkpoint(last)
    return trainer


def main() -> None:
    options = parse_options()
    L.seed_everything(0)
    model = LanguageModel(list(options.files))
    data = make_data(options)
    trainer = fit(options, model, data, PartitionAudit())
    trainer.validate(model, data, verbose=False)
    leave_other_ranks(trainer)
    for name in model.domains:
        loss = trainer.callback_metrics[f"val_loss/{name}"]
        print(f"After {trainer.global_step} steps, the validation loss on {name} is {loss:.4f}")


if __name__ == "__main__":
    main()
