import collections

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_distpart import Bucketed, MultiTask, PartitionedDataModule, Stream, gather_predictions
from lightning_distpart.loading.joining import join_in_order
from tests.audit.projects import Listed
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, sharded, write_shards
from tests.toys import Recorder, make_trainer, sized


class Predicting(Recorder):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        ids = batch["batch"] if isinstance(batch, dict) else batch
        return {"pair": (ids, 2 * ids[:, None]), "names": [f"#{n}" for n in ids.tolist()]}


def plain(result):
    if "pair" not in result:
        return {name: plain(part) for name, part in result.items()}
    ids = result["pair"][0].tolist()
    assert result["pair"][1].tolist() == [[2 * n] for n in ids] and result["names"] == [f"#{n}" for n in ids]
    return ids


def module(data):
    return sized(PartitionedDataModule, predict=data, batch_size=4, num_workers=2)


NINE = list(range(9))
CASES = {
    "indexed": (lambda _: module(range(9)), "ddp", NINE),
    "bucketed": (lambda _: module(Bucketed(range(9), [3, 9, 1, 7, 5, 2, 8, 4, 6], max_tokens=16)), "ddp", NINE),
    "stream": (lambda _: module(Counting(9)), "ddp", NINE),
    "shards": (lambda paths: module(sharded(paths, sizes=[2, 4, 3])), "ddp", NINE),
    "several": (lambda _: module({"a": range(9), "b": Counting(3)}), "ddp", {"a": NINE, "b": [0, 1, 2]}),
    "tasks": (lambda _: module(MultiTask({"b": range(9), "a": Counting(3)})), "ddp", {"b": NINE, "a": [0, 1, 2]}),
    "stock": (lambda _: DataLoader(range(9), batch_size=4), "ddp", NINE),
    "upgraded stream": (
        lambda _: DataLoader(Stream(Counting(9)), batch_size=4, num_workers=2),
        "ddp_partitioned",
        NINE,
    ),
    "upgraded sampler": (
        lambda _: DataLoader(range(20), batch_size=4, sampler=SubsetRandomSampler(NINE)),
        "ddp_partitioned",
        NINE,
    ),
    "batches as keys": (
        lambda _: DataLoader(torch.arange(9), batch_size=None, sampler=[[8, 1], [0, 2, 7], [3, 4, 5, 6]]),
        "ddp_partitioned",
        NINE,
    ),
    "upgraded batches": (
        lambda _: DataLoader(NINE, batch_sampler=Listed([[8, 1], [0, 2, 7], [3, 4, 5, 6]], sampler=None)),
        "ddp_partitioned",
        NINE,
    ),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", CASES)
def test_rank_zero_gets_one_result_for_each_sample_in_dataset_order(name):
    (make, strategy, expected), paths = CASES[name], write_shards([2, 4, 3])

    def job(rank):
        trainer = make_trainer(strategy=strategy)
        result = gather_predictions(trainer, trainer.predict(Predicting(), make(paths)))
        return result and plain(result)

    assert run_ranks(2, job) == [expected, None]


class Summing(Recorder):
    def predict_step(self, batch):
        return batch.sum()


@pytest.mark.parametrize(
    ("model", "loader", "options", "message"),
    [
        (Summing, range(9), {}, "one row or item for each sample"),
        (Predicting, Counting(9), {}, "ddp_partitioned"),
        (Predicting, range(9), {"return_predictions": False}, "BasePredictionWriter"),
    ],
)
def test_what_cannot_be_gathered_is_refused_on_all_ranks(model, loader, options, message):
    def job(rank):
        trainer = make_trainer()
        gather_predictions(trainer, trainer.predict(model(), DataLoader(loader, batch_size=4), **options))

    assert all(message in str(error) for error in errors_on_ranks(2, job, timeout=30))


def test_ragged_tensors_named_tuples_and_padding():
    point = collections.namedtuple("Point", "tokens label")
    batches = [point(torch.ones(2, 3), ["c", "a"]), point(torch.zeros(2, 5), ["b", "a"])]
    joined = join_in_order(batches, [[2, 0], [1, 0]], padding=1)
    assert [len(row) for row in joined.tokens] == [3, 5, 3] and joined.label == ["a", "b", "c"]
    with pytest.raises(ValueError, match="1 indices again"):
        join_in_order(batches, [[2, 0], [1, 0]], padding=0)


def test_as_many_fields_as_samples_and_unbatched_outputs():
    first, second = torch.tensor([2, 3]), torch.tensor([0, 1])
    ids, extra = join_in_order([[first, {"k": -first}], [second, {"k": -second}]], [[2, 3], [0, 1]], padding=0)
    assert ids.tolist() == (-extra["k"]).tolist() == [0, 1, 2, 3]

    def job(rank):
        trainer = make_trainer(strategy="ddp_partitioned")
        result = gather_predictions(trainer, trainer.predict(Summing(), DataLoader(torch.ones(5, 3), batch_size=None)))
        return result and list(map(float, result))

    assert run_ranks(2, job) == [[3.0] * 5, None]
