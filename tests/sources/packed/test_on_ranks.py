"""Packed and streamed Bucketed data on real ranks."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist

from lightning_distpart import (
    Bucketed,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Stream,
    gather_predictions,
)
from tests.documents import Documents, all_tokens, document, length_of, lengths_of, rows_as_numbers, tokens_in
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import ids_in, numbered_shards
from tests.toys import Recorder, fit, flat, make_trainer

COUNTS = [30, 11, 0, 24, 17]


def shards(**options):
    return numbered_shards(COUNTS, transform=document, shuffle_buffer=4, **options)


def size_of(sample):
    return len(sample["input_ids"])


def concatenated(samples):
    return {"input_ids": torch.tensor(flat(sample["input_ids"] for sample in samples))}


SOURCES = {
    "indexed": lambda: Packed(Documents(53), 32, lengths=lengths_of(range(53))),
    "stream": lambda: Packed(Stream(range(53), transform=document), 32),
    "presplit": lambda: Packed(Stream(range(dist.get_rank(), 53, 2), transform=document, presplit=True), 32),
    "shards": lambda: Packed(shards(on_exhausted="repeat"), 32),
    "counted shards": lambda: Packed(shards(sizes="count"), 32),
    "bucketed stream": lambda: Bucketed(Stream(range(53), transform=document), size_of, max_tokens=100),
    "bucketed shards": lambda: Bucketed(shards(on_exhausted="repeat"), size_of, max_tokens=100),
    "bucketed counted shards": lambda: Bucketed(shards(sizes="count"), size_of, max_tokens=100),
}


def loader_of(name, **options):
    own = {"collate_fn": concatenated} if "bucketed" in name else {"batch_size": 3}
    return PartitionedLoader(SOURCES[name](), drop_last=False, **own, **options)


def expected_tokens(name):
    return all_tokens(ids_in(COUNTS) if "shards" in name else range(53))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_equal_steps_exact_resume_and_each_token_scored_once(workers):
    def job(rank):
        results = {}
        for name in SOURCES:
            loader, batches, states = loader_of(name, num_workers=workers), [], []
            for batch in loader:
                batches.append(batch["input_ids"].tolist())
                states.append(json.loads(json.dumps(loader.state_dict())))
            for step, state in list(enumerate(states, 1))[:: 1 + workers]:
                (resumed := loader_of(name, num_workers=workers)).load_state_dict(state)
                assert [batch["input_ids"].tolist() for batch in resumed] == batches[step:], (name, step)
            results[name] = states, list(loader_of(name, mode="eval", num_workers=workers))
        return results

    first, second = run_ranks(2, job)
    for name in SOURCES:
        assert first[name][0] == second[name][0] and len(first[name][0]) > 2, name
        assert tokens_in(first[name][1] + second[name][1]) == expected_tokens(name), name
        assert name == "presplit" or len(first[name][1]) == len(second[name][1]), name


def test_a_resume_on_another_device_count_loses_and_repeats_no_token():
    names = ["indexed", "stream", "counted shards", "bucketed stream", "bucketed counted shards"]

    def job(rank):
        loaders = {name: loader_of(name) for name in names}
        return {name: (list(itertools.islice(loader, 2)), loader.state_dict()) for name, loader in loaders.items()}

    first, second = run_ranks(2, job)
    for name in names:
        (resumed := loader_of(name)).load_state_dict(first[name][1])
        assert tokens_in(first[name][0] + second[name][0] + list(resumed)) == expected_tokens(name), name


@pytest.mark.slow
def test_the_audit_passes_and_predictions_are_in_order():
    def job(rank):
        for name in ("indexed", "stream", "counted shards"):
            data = PartitionedDataModule(SOURCES[name](), SOURCES[name](), batch_size=2, collate_fn=rows_as_numbers)
            fit(data, callbacks=[audit := PartitionAudit(strict=True)], max_epochs=2)
            assert {entry.checks["overlap"].status for entry in audit.report.passes} == {"passed"}, name
        predicted = []
        for stream in (Stream(ids_in(COUNTS)), numbered_shards(COUNTS, sizes="count")):
            source = Bucketed(stream, length_of, max_tokens=100)
            data = PartitionedDataModule(source, source, predict=source)
            fit(data, callbacks=[audit := PartitionAudit(strict=True)])
            assert {entry.checks["overlap"].status for entry in audit.report.passes} == {"passed"}
            trainer = make_trainer()
            predicted.append(gather_predictions(trainer, trainer.predict(Recorder(), data)))
        return predicted

    assert run_ranks(2, job)[0] == [ids_in(COUNTS)] * 2


class SyncsEachStep(Recorder):
    def test_step(self, batch):
        self.log("size", float(len(batch)), on_step=True, sync_dist=True, batch_size=len(batch))


def test_a_sync_in_each_step_is_refused_only_where_steps_cannot_be_equal():
    def job(rank):
        for max_tokens in (20, 10):
            data = PartitionedDataModule(test=Bucketed(Stream(range(9)), lambda _: 10, max_tokens=max_tokens))
            try:
                make_trainer().test(SyncsEachStep(), data, verbose=False)
            except RuntimeError as error:
                raise RuntimeError(f"{max_tokens}: {error}") from None

    for error in errors_on_ranks(2, job, timeout=40):
        assert str(error).startswith("10: test_step syncs across ranks") and "Raise max_tokens" in str(error)
