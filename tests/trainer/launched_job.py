"""A user's script, for Lightning's own launchers and torchrun. Each rank writes what it trained on to a file."""

import argparse
import json
import os
import signal
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import default_collate

from lightning_distpart import PartitionAudit, PartitionedDataModule, Weighted
from tests.toys import Noisy, Recorder, make_trainer


class Data(PartitionedDataModule):
    def setup(self, stage):
        self.train, self.val = Weighted(Noisy(48), range(48)), range(7)
        self.collate_fn = self.collate  # spawned workers get this, and with it the Trainer, by pickle

    def collate(self, samples):
        return default_collate(samples)


class Report(L.Callback):
    def __init__(self, die_at):
        self.die_at = die_at

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.die_at and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, trainer, module):
        report = {"trained": module.trained, "evaluated": module.evaluated, "weights": module.weights}
        Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--worker-start")
    parser.add_argument("--die-at", type=int)
    parser.add_argument("--resume")
    arguments = parser.parse_args()
    torch.manual_seed(0)  # as in the tests' own process
    data = Data(
        global_batch_size=6, num_workers=1, persistent_workers=True, multiprocessing_context=arguments.worker_start
    )
    audit = PartitionAudit()
    trainer = make_trainer(
        devices=arguments.devices,
        num_nodes=arguments.nodes,
        strategy=arguments.strategy,
        max_epochs=3,
        enable_checkpointing=True,
        callbacks=[audit, Report(arguments.die_at), ModelCheckpoint(".", every_n_train_steps=5, save_last=True)],
    )
    trainer.fit(Recorder(), data, ckpt_path=arguments.resume)
    if trainer.is_global_zero:
        Path("audit.json").write_text(audit.report.to_json())
