"""``max_bad_samples`` in training, against the same run on data without a fault."""

import itertools
import queue
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset

from lightning_distpart import (
    Balanced,
    Bucketed,
    Grouped,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedLoader,
    Rebalance,
    Scattered,
    Stream,
    StreamError,
    Weighted,
    sample_ids,
)
from tests.documents import document, documents_in, length_of, lengths_of
from tests.failures.faults import Corrupt, decode, outcomes
from tests.failures.test_sample_ids import Checking, value_of
from tests.ranks import run_ranks
from tests.streams import Counting, epoch_of, noisy, numbered_shards, ranks_of
from tests.sweeps import slow_except
from tests.toys import Recorder, fit, flat, ids_of, joined, make_trainer, sized

pytestmark = pytest.mark.filterwarnings("ignore")
BAD = (0, 7, 8, 21, 1003, 3000)
SIZES = [23, 9, 0, 40, 17, 31]


def shards(bad, make=int, **options):
    return numbered_shards(SIZES, transform=partial(decode, bad, make), **options)


def stream(bad, make=int, **options):
    return Stream(Counting(60), transform=partial(decode, bad, make), **options)


def mixture(bad, make, mix):
    tasks = {"rows": Corrupt(30, bad, make), "plain": stream(bad, make), "shards": shards(bad, make)}
    return MultiTask(tasks, weights=dict.fromkeys(tasks, 1), steps_per_epoch=15, mix=mix)


def is_rare(value):
    return value % 7 == 0


IN_PLACE = {
    "uniform": lambda bad, make: Corrupt(48, bad, make),
    "subset": lambda bad, make: Subset(Corrupt(60, bad, make), range(48)),
    "weighted": lambda bad, make: Weighted(Corrupt(48, bad, make), np.arange(48) % 3 + 1),
    "balanced": lambda bad, make: Balanced(Corrupt(48, bad, make), np.arange(48) % 4 == 0),
    "grouped": lambda bad, make: Grouped(Corrupt(48, bad, make), np.arange(48) % 4),
    "bucketed": lambda bad, make: Bucketed(Corrupt(48, bad, make), lengths_of(range(48)), max_tokens=60),
    "scattered": lambda bad, make: Scattered(lambda: list(range(48)), transform=partial(decode, bad, make)),
    "stream": stream,
    "shuffled stream": partial(stream, shuffle_buffer=9),
    "rebalanced stream": partial(stream, rebalance=Rebalance(is_rare, method="over")),
    "shards": partial(shards, shuffle_buffer=5),
    "sized shards": partial(shards, sizes=SIZES),
    "tasks by step": partial(mixture, mix="step"),
    "tasks by sample": partial(mixture, mix="sample"),
}
REGROUPED = {
    "packed": lambda bad, _: Packed(Corrupt(48, bad, document), 32, lengths=lengths_of(range(48))),
    "packed stream": lambda bad, _: Packed(stream(bad, document, shuffle_buffer=9), 32),
    "packed shards": lambda bad, _: Packed(shards(bad, document), 32),
    "bucketed stream": lambda bad, make: Bucketed(stream(bad, make), length_of, max_tokens=60),
}
SOURCES = IN_PLACE | REGROUPED


def rows_of(batches):
    return flat((batch["batch"] if isinstance(batch, dict) else batch).tolist() for batch in batches)


def loader_of(source, **options):
    return sized(PartitionedLoader, source, **{"batch_size": 4, "max_bad_samples": 20} | options)


@pytest.mark.parametrize("name", IN_PLACE)
def test_no_other_sample_moves_or_gets_other_draws(name):
    sound = rows_of(loader_of(SOURCES[name]((), noisy), max_bad_samples=0))
    assert rows_of(loader_of(SOURCES[name]((), noisy))) == sound
    mended = rows_of(loader_of(SOURCES[name](BAD, noisy)))
    changed = [old[0] in BAD for old in sound]
    assert any(changed) and [old != new for old, new in zip(sound, mended, strict=True)] == changed
    assert not {row[0] for row in mended} & set(BAD)


@pytest.mark.parametrize("name", slow_except(["uniform", "weighted", "balanced", "grouped"], "balanced"))
def test_all_layouts_take_the_same_substitutes(name):
    def epoch(world_size, **options):
        make = partial(SOURCES[name], BAD, int)
        return epoch_of(ranks_of(make, world_size, global_batch_size=12, max_bad_samples=9, **options))

    assert epoch(1) == epoch(3) == epoch(2, num_workers=2)


def trained(name, ckpt_path=None, save=None, limits=(), **options):
    """The model checks `sample_ids` against each batch."""
    model, trainer = Checking(), make_trainer(max_epochs=2, **dict(limits))
    data = sized(PartitionedDataModule, SOURCES[name](BAD, int), batch_size=3, max_bad_samples=20, **options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return model.seen


def require_exact_resume(name, **options):
    first = trained(name, save="three.ckpt", limits={"max_steps": 3}, **options)
    assert first + trained(name, "three.ckpt", **options) == trained(name, **options), name


@pytest.mark.parametrize("name", slow_except(SOURCES, "uniform", "stream", "packed"))
def test_a_resume_is_exact_and_the_ids_name_the_substitutes(name):
    require_exact_resume(name)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"virtual_devices": 4}], ids=str)
def test_a_resume_is_exact_on_ranks(options):
    run_ranks(2, lambda _: [require_exact_resume(name, **options) for name in SOURCES], 400)


@pytest.mark.parametrize("name", slow_except(["shards", "bucketed", "packed stream", "scattered"], "bucketed"))
def test_virtual_devices_take_what_real_ones_do(name):
    real = run_ranks(2, lambda _: trained(name, virtual_devices=2))
    assert trained(name, virtual_devices=2) == flat(zip(*reversed(real), strict=True))


def test_a_substitute_never_has_a_zero_weight():
    weights = np.isin(np.arange(1000), [7, 8, 500])
    assert set(rows_of(loader_of(Weighted(Corrupt(1000, BAD), weights)))) == {500}


@pytest.mark.parametrize("name", ["balanced", "grouped"])
def test_a_substitute_has_the_same_class_or_key(name):
    def keys(bad):
        values = np.array(rows_of(loader_of(SOURCES[name](bad, int)))) % 4
        return (values == 0 if name == "balanced" else values).tolist()

    assert keys(BAD) == keys(())


def test_a_substitute_keeps_the_token_budget():
    loader = loader_of(SOURCES["bucketed"](range(0, 48, 3), int))
    assert all(len(batch) * max(lengths_of(batch.tolist())) <= 60 for batch in loader)


def test_a_bad_document_changes_only_its_own_place_in_a_row():
    sound, mended = (list(loader_of(SOURCES["packed"](bad, None))) for bad in ((), BAD))
    assert not set(flat(flat(map(documents_in, mended)))) & set(BAD)
    for old, new in zip(sound, mended, strict=True):
        kept = (old["seq_idx"] >= 0) & ~torch.isin(old["input_ids"] // 100, torch.tensor(BAD))
        rows = zip(old["input_ids"], kept, new["input_ids"], strict=True)
        assert all(set(tokens[keep].tolist()) <= set(now.tolist()) for tokens, keep, now in rows)


def test_a_packed_stream_leaves_a_bad_document_out(caplog):
    batches = loader_of(SOURCES["packed stream"](BAD, None), drop_last=False)
    assert set(flat(flat(map(documents_in, batches)))) == set(range(60)) - set(BAD)
    assert sum("It is left out" in line for line in caplog.messages) == 4


class Reshuffles(IterableDataset):
    """To open it again would disturb a pass twice over: by its list, and by its place in a file."""

    def __init__(self):
        Path("lines").write_text("".join(f"{number:9999}\n" for number in range(40)))
        self.order, self.file = np.arange(40), open("lines")  # noqa: SIM115

    def __iter__(self):
        np.random.shuffle(self.order)
        self.file.seek(0)
        return (int(self.order[int(line)]) for line in self.file)


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 1, "num_workers": 1}], ids=str)
def test_the_search_for_a_substitute_does_not_disturb_the_stream(options):
    values = rows_of(loader_of(Stream(Reshuffles(), transform=partial(decode, (5, 6), int)), **options))
    assert len(values) == 40 and set(values) == set(range(40)) - {5, 6}


def test_a_stream_that_is_fed_by_a_queue_loses_nothing_or_says_why_it_cannot_go_on():
    def source():
        for number in [*range(8), None]:
            waiting.put(number)
        return Stream(lambda: iter(waiting.get, None), transform=partial(decode, (5,), int))

    waiting = queue.Queue()
    assert set(rows_of(loader_of(source()))) == set(range(8)) - {5}
    with pytest.raises(RuntimeError, match=r"image 5 is truncated.*fed by a Queue. Use larger batches"):
        list(loader_of(source(), batch_size=1))


@pytest.mark.parametrize("name", slow_except(["shuffled stream", "shards"], "shuffled stream"))
def test_a_resume_is_exact_with_one_sample_in_a_batch(name):
    whole, first = rows_of(loader_of(SOURCES[name](BAD, int), batch_size=1)), SOURCES[name]((), int)
    before_bad = rows_of(loader_of(first, batch_size=1)).index(7)
    list(itertools.islice(loader := loader_of(SOURCES[name](BAD, int), batch_size=1), before_bad))
    (resumed := loader_of(SOURCES[name](BAD, int), batch_size=1)).load_state_dict(loader.state_dict())
    assert rows_of(resumed) == whole[before_bad:]


def test_an_error_in_a_streams_own_iterator_says_that_it_is_not_covered():
    with pytest.raises(StreamError, match="max_bad_samples does not cover this"):
        list(loader_of(Stream(lambda: map(partial(decode, BAD, int), range(9)))))


class Pads(Corrupt):
    def __getitems__(self, indices):
        return [torch.full((max(indices),), self[index]) for index in indices]


@pytest.mark.parametrize(("mode", "count"), [("train", 48), ("eval", 44)])
def test_a_dataset_that_pads_each_batch(mode, count):
    values = flat(batch[:, 0].tolist() for batch in loader_of(Pads(48, BAD), mode=mode))
    assert len(values) == count and set(values) == set(range(48)) - set(BAD)


class Batched(Corrupt):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Joined(Corrupt):
    def __getitems__(self, indices):
        return torch.tensor(indices)


def test_a_dataset_that_reads_batches():
    assert rows_of(loader_of(Batched(48, BAD))) == rows_of(loader_of(Corrupt(48, BAD)))
    assert sorted(rows_of(loader_of(Joined(8, ()), collate_fn=torch.clone, max_bad_samples=0))) == list(range(8))
    with pytest.raises(TypeError, match=r"needs the samples of a batch apart.*Joined"):
        list(loader_of(Joined(8, ()), collate_fn=torch.clone))


@pytest.mark.parametrize("name", SOURCES)
def test_data_that_is_all_bad_stops_at_the_limit(name):
    with pytest.raises(RuntimeError, match=r"More than max_bad_samples=3 samples(.|\n)*OSError: image \d+ is"):
        list(loader_of(SOURCES[name](range(10_000), int), max_bad_samples=3))


def test_a_sample_without_any_substitute():
    with pytest.raises(RuntimeError, match="neither can any that may take its place"):
        list(loader_of(Corrupt(4, range(4))))


@pytest.mark.parametrize("limit", [-1, 1.5, True, None])
@pytest.mark.parametrize("make", [partial(PartitionedDataModule, range(4), batch_size=1), PartitionedDDPStrategy])
def test_a_limit_that_is_no_count(make, limit):
    with pytest.raises((TypeError, ValueError), match=f"max_bad_samples.*{limit}"):
        make(max_bad_samples=limit)


def lines_about_samples(results):
    return sorted(line for result in results for line in result.log if line.startswith("Sample"))


@pytest.mark.parametrize("reload", slow_except([0, 1], 0))
def test_each_is_logged_once_over_all_ranks_and_epochs_and_listed_by_the_audit(reload):
    def job(rank):
        audit, data = PartitionAudit(), PartitionedDataModule(Corrupt(48, BAD), batch_size=4, max_bad_samples=4)
        fit(data, max_epochs=4, callbacks=[audit], reload_dataloaders_every_n_epochs=reload)
        return [[one.id for one in entry.bad_samples] for entry in audit.report.passes], str(audit.report)

    results = outcomes(2, job)
    assert [result.trace for result in results] == ["", ""]
    assert [line.split(". ")[0] for line in lines_about_samples(results)] == [
        f"Sample {index} cannot be read (OSError: image {index} is truncated)" for index in (0, 21, 7, 8)
    ]
    listed, text = results[0].value
    assert listed == [[0, 7, 8, 21]] * 4 and "image 21 is truncated" in text


def test_past_the_limit_every_rank_stops_with_the_list():
    def job(rank):
        fit(PartitionedDataModule(Corrupt(48, BAD), batch_size=4, max_bad_samples=3, num_workers=rank))

    for result in outcomes(2, job):
        text = str(result.error)
        assert "More than max_bad_samples=3" in text, result.trace
        assert all(f"image {index} is truncated" in text for index in (0, 7, 8, 21))


@pytest.mark.parametrize("name", slow_except(["uniform", "shards"], "uniform"))
def test_the_audit_takes_no_substitute_for_an_overlap(name):
    def job(rank):
        audit = PartitionAudit(sample_id=lambda batch: batch.tolist())
        fit(sized(PartitionedDataModule, SOURCES[name](BAD, int), batch_size=4, max_bad_samples=9), callbacks=[audit])
        (entry,) = audit.report.passes
        return entry.overlap_status, {value_of(one.id) for one in entry.bad_samples}

    for status, bad in run_ranks(2, job):
        assert status == "passed" and {7, 8} <= bad <= set(BAD)


class Named(Recorder):
    def on_train_batch_start(self, batch, batch_idx):
        assert sample_ids(self.trainer) == ids_of(batch)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, batch_size=4, shuffle=True),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 4, True)),
}


@pytest.mark.parametrize("name", slow_except(LOADERS, "batch sampler"))
def test_the_strategy(name):
    def job(rank):
        strategies = {(): PartitionedDDPStrategy(seed=0), BAD: PartitionedDDPStrategy(seed=0, max_bad_samples=4)}
        return [fit(LOADERS[name](Corrupt(48, bad)), Named(), strategy=s).trained for bad, s in strategies.items()]

    sound, mended = (flat(joined(run)) for run in zip(*run_ranks(2, job), strict=True))
    assert [old != new for old, new in zip(sound, mended, strict=True)] == [old in BAD for old in sound]


def test_a_batch_samplers_last_batch_of_one_bad_sample():
    loader = DataLoader(Corrupt(9, (8,)), batch_sampler=[[0, 1, 2, 3], [4, 5, 6, 7], [8]])
    (trained,) = run_ranks(1, lambda _: fit(loader, strategy=PartitionedDDPStrategy(max_bad_samples=1)).trained)
    assert trained[-1] in ([0], [4])
