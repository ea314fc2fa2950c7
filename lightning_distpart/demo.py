"""Trains on a long tail of scikit-learn's digits with `Balanced`, and shows what each rank was given.

The result is the same on any number of --devices up to 8.
"""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_distpart import Balanced, PartitionAudit, PartitionedDataModule, sample_seed
from lightning_distpart.audit.report import AuditReport
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.examples.common import command_line, leave_other_ranks, make_trainer

CLASSES = 10


@dataclass
class Digits:
    """Images with random noise. Each sample also has its label, its index and its draw's key."""

    images: torch.Tensor
    labels: torch.Tensor
    noise: float

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        # Rare images are drawn many times, so it takes the draw's key to tell an overlap from a wanted repeat.
        return self.images[index] + self.noise * torch.randn(64), self.labels[index], index, sample_seed()


def long_tailed_digits() -> tuple[Digits, Digits]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("The demo needs scikit-learn, which the 'demo' extra installs.") from None
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = pixels.float() / 16
    held_out = torch.arange(len(labels)) % 5 == 2
    kept = torch.cat([(~held_out & (labels == d)).nonzero()[: round(120 * 0.7**d), 0] for d in range(CLASSES)])
    return Digits(images[kept], labels[kept], noise=0.2), Digits(images[held_out], labels[held_out], noise=0.0)


class Classifier(L.LightningModule):
    """A small network that notes every sample that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, CLASSES))
        self.drawn: dict[int, int] = {}
        """The label of each draw, by its key."""
        self.tested: list[int] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels, _, keys = batch
        self.drawn.update(zip(keys.tolist(), labels.tolist(), strict=True))
        return cross_entropy(self.net(images), labels)

    def test_step(self, batch: list[torch.Tensor]) -> None:
        images, labels, indices, _ = batch
        self.tested += indices.tolist()
        logits = self.net(images)
        self.log_dict({"accuracy": (logits.argmax(1) == labels).float().mean(), "loss": cross_entropy(logits, labels)})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def print_what_ranks_saw(ranks: list[tuple[dict[int, int], list[int]]], train: Digits, test: Digits) -> None:
    def print_classes(name: str, labels: Iterable[int]) -> None:
        counts = Counter(labels)
        print(f"{name:<12}", *(f"{counts[digit]:>5}" for digit in range(CLASSES)))

    print("\ndigit       ", *(f"{digit:>5}" for digit in range(CLASSES)))
    print_classes("in the data", train.labels.tolist())
    keys: list[int] = []
    indices: list[int] = []
    for rank, (drawn, tested) in enumerate(ranks):
        print_classes(f"rank {rank} drew", drawn.values())
        keys += drawn
        indices += tested
    scored = len(set(indices))
    print(
        f"\nOverlap: {len(keys) - len(set(keys))} of {len(keys)} draws reached more than one rank.\n"
        "Rare images are drawn many times, so ranks do share images by design.\n"
        f"Test images: {scored} of {len(test)} scored, {len(indices) - scored} twice."
    )


def main() -> None:
    options = command_line(__doc__).parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")

    # The same bits need the same number of threads. Without the variable, Lightning would choose by the device count.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    L.seed_everything(0)
    train, test = long_tailed_digits()
    draws = Balanced(train, train.labels, num_samples=480)
    data = PartitionedDataModule(train=draws, test=test, global_batch_size=48, virtual_devices=8)
    model = Classifier()
    audit = PartitionAudit()
    trainer = make_trainer(
        options, max_epochs=12, callbacks=[audit], enable_progress_bar=False, enable_model_summary=False
    )
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)
    ranks = Team(options.devices).gather((model.drawn, model.tested))
    leave_other_ranks(trainer)
    print_what_ranks_saw(ranks, train, test)
    print(
        f"\nThe audit's report of the last epoch and the test:\n\n{AuditReport(audit.report.passes[-2:])}\n\n"
        f"Test accuracy {metrics['accuracy']:.4f}, loss {metrics['loss']:.4f}.\n"
        f"The weights' digest is {fingerprint(model.state_dict()).hex()}, the same for any --devices."
    )


if __name__ == "__main__":
    main()
