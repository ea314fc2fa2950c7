import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_distpart import Balanced, PartitionedDataModule, PartitionedLoader, Uniform, Weighted

WEIGHTS, CODES, DATA = [1, 0, 2, 4], [1, 0, 1, 1], range(4)
FORMS = {
    "tuple": tuple,
    "array": np.array,
    "float16": lambda values: np.array(values, dtype=np.float16),
    "objects": lambda values: np.array(values, dtype=object),
    "column": lambda values: np.array(values)[:, None],
    "uint8 tensor": lambda values: torch.tensor(values, dtype=torch.uint8),
    "bfloat16 tensor": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "tensor with grad": lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
    "sparse tensor": lambda values: torch.tensor(values).to_sparse(),
    "list of tensors": lambda values: list(torch.tensor(values, dtype=torch.bfloat16)),
    "series": lambda values: pd.Series(values, index=[3, 2, 1, 0]),
    "nullable series": lambda values: pd.Series(values, index=list("wxyz"), dtype="Int64"),
    "frame": lambda values: pd.DataFrame({"value": values}),
    "cuda": pytest.param(
        lambda values: torch.tensor(values, device="cuda"),
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    ),
}


def drawn(source):
    loader = PartitionedLoader(source, batch_size=40)
    return loader.state_dict(), next(iter(loader)).tolist()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_draws_as_a_list_does(form):
    assert drawn(Weighted(DATA, form(WEIGHTS), num_samples=40)) == drawn(Weighted(DATA, WEIGHTS, num_samples=40))
    assert drawn(Balanced(DATA, form(CODES), num_samples=40)) == drawn(Balanced(DATA, CODES, num_samples=40))


@pytest.mark.parametrize(
    "labels",
    [
        list("baBB".lower()),
        [True, False, True, True],
        [10**15, -7, 10**15, 10**15],
        pd.Series(list("babb"), dtype="category"),
    ],
)
def test_labels_of_any_kind(labels):
    assert drawn(Balanced(DATA, labels, num_samples=40))[1].count(1) == 20


def test_proportions_from_a_series_go_by_label():
    source = Balanced(DATA, list("babb"), proportions=pd.Series({"b": 3, "a": 1}), num_samples=40)
    assert drawn(source)[1].count(1) == 10


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Weighted(DATA, [1, 2]), ValueError, "Got 2 weights, but need 4"),
        (lambda: Weighted(DATA, [1, np.nan, 1, 1]), ValueError, r"weights\[1\] is missing.*NaN"),
        (lambda: Weighted(DATA, [1, 1, None, 1]), ValueError, r"weights\[2\] is missing"),
        (lambda: Weighted(DATA, np.ma.masked_equal(WEIGHTS, 4)), ValueError, r"weights\[3\] is missing"),
        (lambda: Weighted(DATA, [1, 1, -2, 1]), ValueError, r"weights\[2\] is negative or infinite \(-2"),
        (lambda: Weighted(DATA, [np.inf, 1, 1, 1]), ValueError, "infinite"),
        (lambda: Weighted(DATA, [0] * 4), ValueError, "all zero"),
        (lambda: Weighted(DATA, list("1234")), TypeError, "real numbers"),
        (lambda: Weighted(DATA, dict.fromkeys(DATA, 1)), TypeError, "not dict"),
        (lambda: Weighted(DATA, WEIGHTS, replacement=False), ValueError, "4 draws without replacement from 3 non-zero"),
        (lambda: Weighted(DATA, WEIGHTS, num_samples=0), ValueError, "num_samples must be at least 1"),
        (lambda: Weighted(DATA, WEIGHTS, num_samples=2.5), TypeError, "num_samples must be an int"),
        (lambda: Balanced(DATA, [0, 1]), ValueError, "Got 2 labels, but need 4"),
        (lambda: Balanced(DATA, ["a", None, "b", "a"]), ValueError, r"labels\[1\] is missing"),
        (lambda: Balanced(DATA, ["a", "b", np.nan, "a"]), ValueError, r"labels\[2\] is missing"),
        (lambda: Balanced(DATA, pd.Series([0, 1, 1, pd.NA])), ValueError, r"labels\[3\] is missing"),
        (lambda: Balanced(DATA, ["a", 1, "b", 1]), TypeError, r"\['int', 'str'\] cannot be sorted"),
        (lambda: Balanced(DATA, [0.1, 0.25, 0.7, 0.9]), ValueError, "measurements"),
        (lambda: Balanced(DATA, CODES, proportions={0: 1, 1: 1, 2: 1}), ValueError, r"lack or add \[2\]"),
        (lambda: Balanced(DATA, CODES, proportions={0: 1}), ValueError, r"lack or add \[1\]"),
        (lambda: Balanced(DATA, CODES, proportions=[1, 1, 1]), ValueError, "one for each class"),
        (lambda: Uniform([]), ValueError, "empty"),
        (lambda: Uniform(iter(DATA)), TypeError, "got range_iterator"),
        (lambda: Uniform("data/train"), TypeError, "got str"),
        (lambda: Uniform(DataLoader(DATA)), TypeError, r"Pass its \.dataset"),
        (lambda: Uniform(pd.Series(WEIGHTS)), TypeError, "indexed by label"),
    ],
)
def test_bad_input_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_datamodule_is_refused_unless_it_is_a_dataset_too():
    class Both(list):
        def train_dataloader(self): ...

    assert Uniform(Both([1, 2])).num_samples == 2
    with pytest.raises(TypeError, match="but got PartitionedDataModule"):
        Uniform(PartitionedDataModule(range(4)))
