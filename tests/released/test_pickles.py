"""What the releases pickled opens whole, and what is pickled now names only public classes."""

import ast
import copy
import importlib
import pickle
import pickletools
from functools import partial

import numpy as np
import pytest
import torch

from lightning_distpart import (
    Balanced,
    DistributedWeightedSampler,
    PartitionedLoader,
    PartitionedSampler,
    Uniform,
    Weighted,
)
from lightning_distpart.core.migrations import Bag
from tests.ranks import ROOT, run_ranks
from tests.released import cases, mid_run_cases, pickled_cases, second_cases
from tests.toys import make_trainer


def names_in(value):
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(value)) if isinstance(text, str)]
    return {text for text in texts if text.startswith(("lightning_distpart.", "lightning_distpart:"))}


@pytest.mark.needs(torch="2.13")  # the pickles hold objects of torch's own, which older versions cannot open
@pytest.mark.parametrize("release", ["05e306c", "817df4b"])
def test_used_objects_and_subclasses_of_a_release_open_whole(release):
    old = pickle.loads((ROOT / "tests" / "fixtures" / release / "used.pickle").read_bytes())
    new = pickled_cases.objects()
    for name, loader in old["loaders"].items():
        again = pickle.loads(pickle.dumps(loader))
        expected = cases.run_loader(new["loaders"][name], 3, with_states=False)
        assert cases.run_loader(loader, 3, with_states=False) == expected, name
        assert cases.run_loader(again, 3, with_states=False) == expected, name
        assert again.state_dict()["data"] == new["loaders"][name].state_dict()["data"], name
    subclassed = old["loaders"]["a subclass"].source
    assert (type(subclassed), subclassed.tag, subclassed._secret) == (pickled_cases.Tagged, 4, 8)
    assert list(old["sampler"]) == list(new["sampler"])
    if "skipping" in old:
        assert (old["skipping"].skipped_steps, old["skipping"].max_in_a_row) == ([2, 5], 3)
    models = cases.Noting(), cases.Noting()
    for model, data in zip(models, (old["data"], pickled_cases.Data(20)), strict=True):
        make_trainer().fit(model, data)
    assert models[0].runs == models[1].runs
    assert old["data"].hparams == {"size": 20}


@pytest.mark.parametrize("name", second_cases.NAMES)
@pytest.mark.sweep(every=3)
def test_a_copied_loader_goes_on_alike_and_names_only_public_classes(name):
    loader = second_cases.make_loader(name, 0)
    list(loader)
    next(iter(loader))
    copies = pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)
    assert [one.state_dict() for one in copies] == [loader.state_dict()] * 2
    expected = cases.run_loader(loader, 1, with_states=False)
    assert [cases.run_loader(one, 1, with_states=False) for one in copies] == [expected] * 2
    assert all(":" in text or "neighbors" in name for text in names_in(loader))  # a Graph has a pickle of its own


def test_nothing_imports_a_name_that_only_old_pickles_should_find():
    """Such an import gives a stand-in, where it would otherwise fail."""
    for path in (
        path for folder in ("lightning_distpart", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("lightning_distpart."):
                module = importlib.import_module(node.module)
                found = [getattr(module, alias.name, None) for alias in node.names]
                assert not [one for one in found if Bag in getattr(one, "__bases__", ())], f"{path}:{node.lineno}"


def test_the_samplers_keep_their_epoch_and_their_weights():
    weighted = DistributedWeightedSampler(range(9), 30, seed=2)
    weighted.weights = [1, 0, 3]
    list(weighted)
    for sampler in (weighted, PartitionedSampler(range(9), 2, 1)):
        again = pickle.loads(pickle.dumps(sampler))
        assert [list(again), list(again)] == [list(sampler), list(sampler)]
        assert names_in(sampler) == {f"lightning_distpart:{type(sampler).__name__}"}


def test_weights_of_any_size_keep_their_digest():
    weights = np.exp(np.random.default_rng(0).normal(0, 12, 10**5))
    for given in (weights, np.sort(weights)):
        loader = PartitionedLoader(Weighted(range(10**5), given), batch_size=4)
        assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


def test_attributes_of_a_user_or_a_subclass_are_kept():
    source = pickled_cases.Tagged(4)
    source.note = "mine"
    for again in (pickle.loads(pickle.dumps(source)), copy.deepcopy(source), copy.copy(source)):
        assert (again.num_samples, again.tag, again._secret, again.note) == (41, 4, 8, "mine")
        assert not hasattr(again, "other")


class KnowsItsLoader:
    def __init__(self):
        self.loader = None
        self.rows = [5, 6]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_a_dataset_may_refer_back_to_its_loader():
    dataset = KnowsItsLoader()
    dataset.loader = PartitionedLoader(Uniform(dataset, shuffle=False), batch_size=2)
    again = pickle.loads(pickle.dumps(dataset))
    assert [batch.tolist() for batch in again.loader] == [[5, 6]]
    assert again.loader.dataset is again


@pytest.mark.parametrize("release", ["05e306c", "817df4b"])
@pytest.mark.parametrize("name", mid_run_cases.CASES)
@pytest.mark.needs(torch="2.13")
def test_a_checkpoint_whose_hyperparameters_hold_the_running_trainer_resumes(release, name):
    path = ROOT / "tests" / "fixtures" / release / f"mid-run-{name}.ckpt"
    trained = partial(mid_run_cases.trained, name, as_first_release=release == "05e306c")

    def job(rank):
        held = torch.load(path, weights_only=False)["hyper_parameters"]["held"]
        unbroken = trained()
        if name == "strategy":  # it has the options that it was given
            assert (held[0]._seed, held[0]._virtual_devices) == (1, None)
        else:
            assert len(held[0].train_dataloader()) and held[0].batch_size == 2
        assert type(held[1].report.passes) is list
        return unbroken, trained(ckpt_path=path)

    for unbroken, resumed in run_ranks(2, job):
        assert resumed and resumed == unbroken[-len(resumed) :]


@pytest.mark.parametrize("name", mid_run_cases.CASES)
def test_so_does_such_a_checkpoint_of_this_release(name):
    def job(rank):
        return mid_run_cases.trained(name, saved_in="."), mid_run_cases.trained(name, ckpt_path=f"{name} step=3.ckpt")

    for unbroken, resumed in run_ranks(2, job):
        assert resumed and resumed == unbroken[-len(resumed) :]


class Named(Balanced):
    def __init__(self, labels):
        super().__init__(range(40), [0] * 20 + [1] * 20, proportions=[1, 3])
        self.labels = labels


def test_a_subclasses_attribute_is_not_taken_for_the_argument_of_that_name():
    copied = pickle.loads(pickle.dumps(Named(["cat", "dog"])))
    (drawn,) = PartitionedLoader(copied, batch_size=40)
    assert (drawn < 20).sum() == 10 and copied.labels == ["cat", "dog"]


@pytest.mark.needs(torch="2.5")
def test_weights_only_loads_a_source_if_its_class_is_allowed():
    torch.save(Uniform([3, 4], shuffle=False), "source.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load("source.pt", weights_only=True)
    with torch.serialization.safe_globals([Uniform]):
        source = torch.load("source.pt", weights_only=True)
    assert [batch.tolist() for batch in PartitionedLoader(source, batch_size=2)] == [[3, 4]]
