import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_distpart import Bucketed, PartitionedLoader, testing, token_weight
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import epoch_of, ranks_of
from tests.toys import Noisy, flat, ids_of

LENGTHS = np.random.default_rng(0).integers(5, 201, 2000)


def bucketed(lengths=LENGTHS, max_tokens=1024, **options):
    return Bucketed(range(len(lengths)), lengths, max_tokens=max_tokens, **options)


def batches_in_order(ranks):
    return flat(zip(*([ids_of(batch) for batch in loader] for loader in ranks), strict=True))


def test_little_padding_a_true_length_and_new_batches_each_epoch():
    loader = PartitionedLoader(bucketed())
    first, second = epoch_of([loader]), epoch_of([loader])
    for batches in (first, second):
        costs = [len(batch) * LENGTHS[batch].max() for batch in batches]
        assert sorted(flat(batches)) == list(range(2000)) and len(batches) == len(loader)
        assert max(costs) <= 1024 and sorted(costs)[1] > 0.8 * 1024 and LENGTHS.sum() / sum(costs) >= 0.95
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5


def test_more_devices_take_the_same_batches_and_report_the_leftovers(caplog):
    alone, ranks = epoch_of([PartitionedLoader(bucketed())]), ranks_of(bucketed, 5)
    kept = len(alone) - len(alone) % 5
    assert batches_in_order(ranks) == alone[:kept] and kept < len(alone)
    assert ranks[0].sampler.ledger.dropped == len(flat(alone[kept:])) and "fewer than the ranks" in caplog.text


@pytest.mark.slow
@given(st.lists(st.integers(1, 30), min_size=4, max_size=40), st.integers(1, 4), st.sampled_from(["train", "eval"]))
def test_nothing_is_left_out_in_evaluation_or_without_drop_last(lengths, world_size, mode):
    ranks = ranks_of(lambda: bucketed(lengths, 60), world_size, mode=mode, drop_last=False)
    shards = [[ids_of(batch) for batch in loader] for loader in ranks]
    assert [len(shard) for shard in shards] == [len(loader) for loader in ranks]
    assert all(len(batch) * max(lengths[index] for index in batch) <= 60 for batch in flat(shards))
    ids = flat(flat(shards))
    assert set(ids) == set(range(len(lengths))) and len(ids) == len(lengths) + ranks[0].sampler.ledger.repeated
    assert len(set(map(len, shards))) == 1 or (mode == "eval" and ranks[0].sampler.why_uneven())


def test_conformance():
    testing.assert_source_conforms(lambda: Bucketed(Noisy(53), LENGTHS[:53], max_tokens=500))


def test_a_resume_on_another_device_count_loses_and_repeats_nothing():
    stopped, resumed = ranks_of(bucketed, 3, drop_last=False), ranks_of(bucketed, 8, drop_last=False)
    before = epoch_of(stopped, 11)
    for loader in resumed:
        loader.load_state_dict(stopped[0].state_dict())
    assert sorted(flat(before + epoch_of(resumed))) == list(range(2000))


def test_samples_over_the_budget(caplog):
    lengths = [4, 99, 4, 50, 4]
    with pytest.raises(ValueError, match=r"Sample 1 has length 99.*2 of 5.*'skip' or 'isolate'"):
        bucketed(lengths, 12)
    isolated, skipped = (PartitionedLoader(bucketed(lengths, 12, on_oversize=way)) for way in ("isolate", "skip"))
    assert sorted(map(sorted, epoch_of([isolated]))) == [[0, 2, 4], [1], [3]]
    assert sorted(flat(epoch_of([skipped]))) == [0, 2, 4] and "leaves out 2 samples" in caplog.text
    with pytest.raises(ValueError, match="exact evaluation"):
        PartitionedLoader(skipped.source, mode="eval")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: bucketed([1.5, 2]), "whole numbers"),
        (lambda: bucketed([-1, 2]), "negative"),
        (lambda: Bucketed(range(3), [1, 2], max_tokens=9), "one for each sample"),
        (lambda: ranks_of(lambda: bucketed([1, 2]), 2), "fewer than the 2 devices"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_token_weight_gives_the_gradient_of_the_joined_batch():
    tokens, model = torch.randn(100, 3, dtype=torch.float64), torch.nn.Linear(3, 1).double()

    def job(rank):
        mine, replica = (tokens[:10], tokens[10:])[rank], torch.nn.parallel.DistributedDataParallel(model)
        (replica(mine).square().mean() * token_weight(torch.tensor(len(mine)))).backward()
        return model.weight.grad.flatten().tolist()

    gradients = run_ranks(2, job)
    model(tokens).square().mean().backward()
    assert gradients == [pytest.approx(model.weight.grad.flatten().tolist())] * 2


def test_a_bad_token_count_on_one_rank_is_raised_on_all():
    assert all("not -1" in str(error) for error in errors_on_ranks(2, lambda rank: token_weight(-rank), timeout=30))
