"""Full rows, rows without labels, and the count of tokens."""

import itertools
import json

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_distpart import (
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Stream,
    Weighted,
    preview,
    sample_ids,
    testing,
)
from lightning_distpart.sources.packed import streamed
from tests.audit.projects import AnyBatch
from tests.documents import Documents, all_tokens, document, lengths_of, tokens_in
from tests.ranks import run_ranks
from tests.toys import fit, flat

SIZE = 70
SHARDS = [range(30), range(30, SIZE)]


def joined(data, **options):
    return Packed(data, 16, method="concatenate", **options)


SOURCES = {
    "dataset": lambda: joined(Documents(SIZE), lengths=lengths_of(range(SIZE))),
    "stream": lambda: joined(Stream(range(SIZE), transform=document, shuffle_buffer=5)),
    "shards": lambda: joined(Stream.from_shards(SHARDS, iter, transform=document)),
    "counted": lambda: joined(Stream.from_shards(SHARDS, iter, transform=document, sizes="count")),
}


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(streamed, "_ROWS_IN_A_WINDOW", 3)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_every_token_comes_once_and_only_a_shards_last_row_is_not_full(name, mode):
    rows = list(PartitionedLoader(SOURCES[name](), batch_size=1, mode=mode, drop_last=False))
    parts = SHARDS if name in ("shards", "counted") else [range(SIZE)]
    assert tokens_in(rows) == all_tokens(range(SIZE))
    assert len(rows) == sum(-(-len(all_tokens(part)) // 16) for part in parts)
    assert sum(int((row["seq_idx"] < 0).any()) for row in rows) <= len(parts)


def test_the_rows_are_those_of_cutting_the_joined_documents():
    tokens = torch.tensor(all_tokens(range(SIZE)))
    for source in (SOURCES["dataset"](), joined(Stream(range(SIZE), transform=document))):
        rows = torch.cat([batch["input_ids"] for batch in PartitionedLoader(source, batch_size=4, mode="eval")])
        assert rows.flatten()[: len(tokens)].equal(tokens)


@pytest.mark.parametrize("name", ["stream", "dataset", "draws"])
@pytest.mark.slow
def test_conformance(name):
    draws = lambda: joined(Weighted(Documents(SIZE), range(SIZE)), lengths=lengths_of(range(SIZE)))  # noqa: E731
    testing.assert_source_conforms(SOURCES.get(name, draws), global_batch_size=6, world_sizes=[2])


@pytest.mark.parametrize("name", ["shards", "counted"])
@pytest.mark.sweep(every=2)
def test_shards_resume_from_every_row(name):
    def loader():
        return PartitionedLoader(SOURCES[name](), batch_size=1)

    stopped = loader()
    rows, states = zip(*((str(row), stopped.state_dict()) for row in stopped), strict=True)
    for step, state in enumerate(states[:-1], 1):
        (resumed := loader()).load_state_dict(json.loads(json.dumps(state)))
        assert tuple(map(str, resumed)) == rows[step:]


def one_too_long(number):
    tokens = [100 * number + place for place in range(1, 10)]
    return {"input_ids": tokens, "labels": tokens}


def after_a_long_prompt(number):
    return {"input_ids": [number + 1] * 20, "labels": [-100] * 17 + [1] * 3}


TOO_LONG = list(map(one_too_long, range(20)))


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        (Packed(TOO_LONG, 8, lengths=[9] * 20), 20),
        (Packed(Weighted(TOO_LONG, [1] * 20), 8, lengths=[9] * 20), 20),
        (Packed(Stream(TOO_LONG), 8), 20),
        (Packed(Stream(range(2), transform=after_a_long_prompt), 8), 1),
    ],
    ids=["dataset", "draws", "stream", "prompts"],
)
def test_a_piece_without_labels_makes_no_row(source, rows):
    batches = list(PartitionedLoader(source, batch_size=1))
    assert len(batches) == rows and all((batch["labels"] != -100).any() for batch in batches)


def test_documents_without_labels_keep_every_token():
    tokens = [one["input_ids"] for one in TOO_LONG]
    for source in (Packed(tokens, 8, lengths=[9] * 20), Packed(Stream(tokens), 8)):
        assert tokens_in(PartitionedLoader(source, batch_size=1)) == flat(tokens)


@pytest.mark.slow
def test_a_stream_that_leaves_rows_out_conforms():
    testing.assert_source_conforms(lambda: Packed(Stream(TOO_LONG), 8), global_batch_size=2, world_sizes=[2])


@pytest.mark.parametrize("as_task", [False, True])
def test_a_position_among_rows_without_labels_goes_on_with_the_same_others(as_task):
    """Documents without labels still have the rows, and so the states, of an earlier release."""

    def loader(documents):
        source = Packed(documents, 8, lengths=[9] * 20)
        return PartitionedLoader(MultiTask({"a": source}, steps_per_epoch=60) if as_task else source, batch_size=1)

    def rows(batches):
        tokens = [(batch["batch"] if as_task else batch)["input_ids"][0].tolist() for batch in batches]
        return [row for row in tokens if row[0] % 100 == 1]

    for steps in (5, 17, 22 + 9 * as_task):
        earlier = loader([one["input_ids"] for one in TOO_LONG])
        batches = iter(earlier)
        list(itertools.islice(batches, steps))
        (resumed := loader(TOO_LONG)).load_state_dict(earlier.state_dict())
        expected, found = rows(batches), rows(resumed)
        assert expected == (found[: len(expected)] if as_task else found)


def unequal_fill():
    tasks = {
        "full": Packed(Stream(range(40), transform=lambda n: [n + 1] * 8), 8),
        "half": Packed([[1] * 5] * 30, 8, lengths=[5] * 30),
    }
    return MultiTask(tasks, weights=[1, 1], steps_per_epoch=10, mix="sample")


class Stops(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint("three.ckpt")


def test_tokens_are_logged_and_saved_alike_on_any_device_count(caplog):
    def job(rank, name, **options):
        data = PartitionedDataModule(unequal_fill(), global_batch_size=12, virtual_devices=3, seed=0)
        logger = CSVLogger(".", name, version=0)
        model = fit(
            data, AnyBatch(), logger=logger, log_every_n_steps=5, accumulate_grad_batches=2, max_epochs=2, **options
        )
        model.trainer.save_checkpoint(f"{name}.ckpt")
        return caplog.text.count("has had 50% of the packed rows, but 6")

    assert run_ranks(2, lambda rank: job(rank, "two", callbacks=[Stops()])) == [1, 0]
    job(0, "one", ckpt_path="three.ckpt")
    for name in ("two", "one"):
        assert torch.load(f"{name}.ckpt")["lightning_distpart run"]["tokens"]["tokens"] == {"full": 960, "half": 600}
        with open(f"{name}/version_0/metrics.csv") as logged:
            assert logged.read().split() == ["step,tokens,tokens/full,tokens/half", "4,780,480,300", "9,1560,960,600"]


def test_preview_shows_each_tasks_share_of_tokens():
    plan = preview(unequal_fill(), world_size=2, batch_size=6)
    assert plan.epochs[0].row_shares == {"full": 0.5, "half": 0.5}
    assert plan.epochs[0].token_shares == {"full": 8 / 13, "half": 5 / 13} and "61.5%" in str(plan)


@pytest.mark.parametrize("make", [SOURCES["stream"], SOURCES["shards"], unequal_fill])
@pytest.mark.sweep(every=3)
def test_preview_of_a_datamodule_names_the_documents_of_the_runs_rows(make):
    class Data(PartitionedDataModule):
        def setup(self, stage):
            self.train = make()

    class Naming(AnyBatch):
        def training_step(self, batch):
            self.batches.append(sample_ids(self.trainer))
            return self.weight * 1

    def job(rank):
        L.seed_everything(7, verbose=False)
        plan = preview(Data(global_batch_size=4), world_size=2)
        batches = fit(Data(global_batch_size=4), Naming(), callbacks=[PartitionAudit()]).batches
        return batches[:5] == [plan.samples(step, rank) for step in range(5)] and len(batches) == plan.epochs[0].steps

    assert run_ranks(2, job) == [True, True]
    with pytest.raises(TypeError, match="brings its own batch size"):
        preview(Data(batch_size=2), world_size=2, seed=3)
