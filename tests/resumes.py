"""Comparing an unbroken fit with a resume from each of its checkpoints, by the ids and draws of every step."""

import lightning as L
import torch
from torch.utils._pytree import tree_leaves

from tests.ranks import run_ranks
from tests.toys import make_trainer


class Learner(L.LightningModule):
    """Its weight depends on every number in every batch, and on their order."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = {}

    def training_step(self, batch, batch_idx):
        tensors = [leaf.double() for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
        self.steps.setdefault(self.global_step, []).append([self.current_epoch, batch_idx, *map(str, tensors)])
        return (self.weight * sum(tensor.sum() for tensor in tensors).sin() - 0.3).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SavesAll(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"step {trainer.global_step}.ckpt")

    def on_train_epoch_start(self, trainer, *_):
        trainer.save_checkpoint(f"before epoch {trainer.current_epoch}.ckpt")


def train(make, *, saves=False, ckpt_path=None):
    """``make`` returns the model, the data and the Trainer's options."""
    model, data, options = make()
    options = options | {"callbacks": [*options.get("callbacks", ()), *[SavesAll()] * saves]}
    make_trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model.steps, model.weight.item()


def all_devices(ranks):
    """The batches of each step, whichever rank took them."""
    return {step: sorted(batch for steps, _ in ranks for batch in steps[step]) for step in ranks[0][0]}


def assert_exact_resumes(make, saved_on=2, resumed_on=2, every=1):
    """Return the unbroken run's steps."""
    unbroken = run_ranks(saved_on, lambda _: train(make, saves=True))
    expected = all_devices(unbroken)
    names = [*(f"step {step}" for step in range(1, len(expected), every)), "before epoch 1"]
    resumed = run_ranks(resumed_on, lambda _: [train(make, ckpt_path=f"{name}.ckpt") for name in names])
    for name, ranks in zip(names, zip(*resumed, strict=True), strict=True):
        first = torch.load(f"{name}.ckpt", weights_only=True)["global_step"]
        assert all_devices(ranks) == {step: batches for step, batches in expected.items() if step >= first}, name
        assert ranks[0][1] == unbroken[0][1], name
    return expected
