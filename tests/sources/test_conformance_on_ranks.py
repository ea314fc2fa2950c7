"""What every source guarantees, on real ranks. Shards, presplit streams and Scattered cannot run without them."""

import pickle

import pytest
from torch.utils.data import DataLoader

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.loading.upgrade import upgraded
from lightning_distpart.sources.bare import as_source
from lightning_distpart.trainer.upgrading.choice import Occasion
from lightning_distpart.trainer.upgrading.indexed import choose_for_dataset
from tests.ranks import run_ranks
from tests.released import cases
from tests.sweeps import slow_except
from tests.toys import Noisy, flat, make_trainer

NAMES = [*cases.SOURCES, *cases.USERS_LOADERS]
# How many samples each has, for those that training and evaluation must give at most once in a pass.
SIZES = {"uniform": 41, "tensors": 41, "neighbors": 41, "bucketed": 47, "scattered": 41, "stream": 41}
SIZES |= {"shards": 68, "few shards": 47, "sized shards": 68, "presplit": 39}


def make(name, workers=0, mode="train"):
    if name in cases.SOURCES:
        return cases.make_loader(name, workers, mode)
    loader = DataLoader(Noisy(41), **cases.USERS_LOADERS[name](), num_workers=workers, collate_fn=cases.collate)
    trainer = make_trainer()
    source = choose_for_dataset(loader, Occasion(trainer, Team(2), True, 2, None, seed=5, order_seed=5), None)
    return upgraded(loader, source, "train", seed=5)


def batches(loader):
    return [cases.ids_and_draws(batch) for batch in loader]


@pytest.mark.parametrize(
    "name",
    slow_except(NAMES, "balanced", "bucketed", "scattered", "shards", "tasks", "mixed by sample", "a user's sampler"),
)
def test_equal_steps_a_true_length_and_exact_resume_from_every_step(name):
    def job(rank):
        unbroken = make(name)
        first, second, states = batches(unbroken), [], [cases.plain(unbroken.state_dict())]
        copied = pickle.loads(pickle.dumps(unbroken))
        for batch in unbroken:
            second.append(cases.ids_and_draws(batch))
            states.append(cases.plain(unbroken.state_dict()))
        third = batches(unbroken)
        assert batches(copied) == second and unbroken.sampler.plan.length() in (None, len(first))
        for step, state in enumerate(states):
            (resumed := make(name)).load_state_dict(state)
            assert batches(resumed) == second[step:] and batches(resumed) == third, step
        return states

    first, second = run_ranks(2, job)
    assert first == second and len(first) > 2


@pytest.mark.parametrize("workers", slow_except([0, 2], 0))
def test_training_repeats_nothing_and_evaluation_gives_each_sample_once(workers):
    def job(rank):
        modes = ("train", "eval")
        return {name: [flat(ids for ids, _ in batches(make(name, workers, m))) for m in modes] for name in SIZES}

    ranks = run_ranks(2, job)
    for name, size in SIZES.items():
        trained, evaluated = (flat(rank[name][mode] for rank in ranks) for mode in (0, 1))
        assert len(set(trained)) == len(trained) > size / 2, name
        assert len(set(evaluated)) == len(evaluated) == size, name


@pytest.mark.parametrize("name", cases.SOURCES)
def test_a_source_says_what_it_is(name):
    source = as_source(cases.SOURCES[name]())
    text = repr(source)
    assert text.startswith(("Strided(", f"{type(source).__name__}(")) and " at 0x" not in text and len(text) < 300
