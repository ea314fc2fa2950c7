"""`token_weight` with other terms, batches without labels, and gradients that are not finite."""

import lightning as L
import pytest
import torch

from lightning_distpart import PartitionedDataModule, SkipBadSteps, Uniform, token_weight
from tests.ranks import run_ranks
from tests.toys import fit

LAYOUTS = {
    "in a fixed order": lambda ranks: ({"virtual_devices": 4}, {}),
    "in turn": lambda ranks: ({"virtual_devices": 4, "bitwise": False}, {}),
    "accumulated": lambda ranks: ({}, {"accumulate_grad_batches": 4 // ranks}),
}


class Model(L.LightningModule):
    """A batch is a number of tokens, each of which has that number for its gradient."""

    def __init__(self):
        super().__init__()
        self.weight, self.penalised = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.ones(()))
        self.gradients = []

    def mean(self, tokens):
        return self.weight * tokens * tokens / tokens

    def training_step(self, batch):
        return self.mean(batch[0]) * token_weight(batch[0]) + self.penalised

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append([self.weight.grad.item(), self.penalised.grad.item()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def train(tokens, model, layout, ranks, **options):
    of_data, of_trainer = LAYOUTS[layout](ranks)
    data = PartitionedDataModule(Uniform(tokens, shuffle=False), batch_size=1, **of_data)
    return fit(data, model, **of_trainer, **options)


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_other_terms_keep_their_gradient_and_a_batch_without_labels_adds_nothing(ranks):
    steps = [[10, 10, 1000, 1000], [0, 7, 0, 3], [5, 0, 0, 0]]
    expected = [pytest.approx([sum(n * n for n in step) / sum(step), 1], rel=1e-5) for step in steps]

    def job(rank):
        for layout in LAYOUTS:
            skips = SkipBadSteps()
            model = train([n for step in steps for n in step], Model(), layout, ranks, callbacks=[skips])
            assert model.gradients == expected and not skips.skipped_steps, layout

    run_ranks(ranks, job)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda tokens: token_weight(tokens) * token_weight(1000), "in one batch"),
        (lambda tokens: token_weight(tokens) if tokens == 1 else 1, "only some batches"),
        (lambda tokens: token_weight(tokens) if tokens == 4 else 1, "only some batches"),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_counts_that_no_one_weight_can_serve_are_refused_before_the_update(layout, weight, message):
    class Odd(Model):
        def training_step(self, batch):
            return self.mean(batch[0]) * weight(batch[0]) + self.penalised

    with pytest.raises(ValueError, match=message):
        train([1, 2, 3, 4], model := Odd(), layout, 1)
    assert not model.gradients


def test_a_finite_loss_with_a_gradient_that_is_not_is_skipped():
    class Kinked(Model):
        def mean(self, tokens):
            return (self.weight * (tokens - 3).abs()).sqrt()

    def job(rank):
        for layout in LAYOUTS:
            model = train(list(range(1, 9)), Kinked(), layout, 2, callbacks=[skips := SkipBadSteps()])
            assert skips.skipped_steps == [0] and len(model.gradients) == 1 and model.weight == 1, layout

    run_ranks(2, job)
