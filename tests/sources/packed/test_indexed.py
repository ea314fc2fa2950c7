"""Packed over a dataset, and what its batches hold."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import Subset, get_worker_info

from lightning_distpart import (
    Bucketed,
    DataLeakError,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionedSampler,
    ResumeError,
    Stream,
    StreamError,
    Weighted,
    preview,
)
from tests.documents import Documents, all_tokens, length_of, lengths_of, plain, rows_as_numbers, tokens_in
from tests.toys import fit, flat


def packed(size=53, max_length=16, **options):
    return Packed(Documents(size), max_length, lengths=lengths_of(range(size)), **options)


def one_batch(samples, max_length, lengths, **options):
    source = Packed(samples, max_length, lengths=lengths, **options)
    return next(iter(PartitionedLoader(source, mode="eval", batch_size=9)))


def test_a_batch_follows_the_conventions_of_transformers():
    samples = [
        {"weight": [0.5] * len(ids), "input_ids": np.uint16(ids), "labels": ids, "attention_mask": [1] * len(ids)}
        for ids in ([1, 2], [3, 4, 5], [6, 7, 8, 9])
    ]
    batch = one_batch(samples, 5, [2, 3, 4], pad_value=77)
    assert {name: torch.as_tensor(values).tolist() for name, values in batch.items()} == {
        "input_ids": [[6, 7, 8, 9, 77], [3, 4, 5, 1, 2]],
        "weight": [[0.5, 0.5, 0.5, 0.5, 0], [0.5] * 5],
        "labels": [[-100, 7, 8, 9, -100], [-100, 4, 5, -100, 2]],
        "position_ids": [[0, 1, 2, 3, 0], [0, 1, 2, 0, 1]],
        "seq_idx": [[0, 0, 0, 0, -1], [1, 1, 1, 2, 2]],
        "cu_seq_lens_q": [0, 4, 5, 8, 10],
        "cu_seq_lens_k": [0, 4, 5, 8, 10],
        "max_length_q": 4,
        "max_length_k": 4,
    }
    dtypes = [batch[name].dtype for name in ("input_ids", "weight", "position_ids", "seq_idx", "cu_seq_lens_q")]
    assert dtypes == [torch.int64, torch.float32, torch.int64, torch.int32, torch.int32]
    assert one_batch(samples, 5, [2, 3, 4], pad_value={"weight": 9})["weight"][0, -1] == 9
    assert samples[0]["labels"] == [1, 2]


@pytest.mark.parametrize("causal", [True, False])
def test_the_mask_gives_what_each_document_gets_alone(causal):
    samples = [{"input_ids": [n] * n, "vectors": torch.randn(n, 4)} for n in (2, 3, 4, 1, 6)]
    batch = one_batch(samples, 9, [2, 3, 4, 1, 6])
    heads = batch["vectors"][:, None]
    together = scaled_dot_product_attention(heads, heads, heads, Packed.attention_mask(batch, causal=causal))[:, 0]
    assert together.isfinite().all()
    for sample in samples:
        alone = scaled_dot_product_attention(*[sample["vectors"][None]] * 3, is_causal=causal)[0]
        torch.testing.assert_close(together[batch["input_ids"] == sample["input_ids"][0]], alone)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_each_token_comes_once_and_a_split_document_is_read_alike_for_all_its_pieces(mode):
    options = {"mode": mode, "batch_size": 2, "drop_last": False, "world_size": 2}
    ranks = [PartitionedLoader(packed(), rank=rank, **options) for rank in range(2)]
    epochs, before = [], torch.get_rng_state()
    for _ in range(2):
        batches = flat(ranks)
        assert tokens_in(batches) == all_tokens(range(53))
        ids, noise = (torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "noise"))
        epochs.append(set(zip((ids[ids > 0] // 100).tolist(), noise[ids > 0].tolist(), strict=True)))
    assert len(epochs[0]) == 53 and (epochs[0] == epochs[1]) == (mode == "eval")
    assert torch.get_rng_state().equal(before)


def test_a_resume_reads_only_what_is_left_and_refuses_other_rows():
    stopped, source = PartitionedLoader(packed(max_length=32), batch_size=2), packed(max_length=32)
    list(itertools.islice(stopped, 7))
    (resumed := PartitionedLoader(source, batch_size=2)).load_state_dict(stopped.state_dict())
    batches = list(resumed)
    assert plain(batches) == plain(list(PartitionedLoader(packed(max_length=32), batch_size=2))[7:])
    assert sorted(source.dataset.dataset.loaded) == sorted({token // 100 for token in tokens_in(batches)})
    with pytest.raises(ResumeError, match="max_length was 32 and is now 16"):
        PartitionedLoader(packed(), batch_size=2).load_state_dict(stopped.state_dict())


def test_the_order_is_pinned():
    """Checkpoints store positions in it."""
    assert preview(packed(max_length=32), world_size=1, batch_size=3, seed=1).samples(2, epoch=3) == [
        [45, 2],
        [52, 18],
        [6, 41],
    ]


def test_truncation_is_counted(caplog):
    batches = list(PartitionedLoader(packed(on_oversize="truncate"), mode="eval", batch_size=4))
    assert tokens_in(batches) == [token for token in all_tokens(range(53)) if token % 100 <= 16]
    cuts = [length - 16 for length in lengths_of(range(53)) if length > 16]
    assert f"cuts {sum(cuts)} tokens from {len(cuts)} documents" in caplog.text


def test_preview_names_each_rows_documents_and_reads_none():
    source = packed(max_length=32)
    plan = preview(source, world_size=2, batch_size=1, drop_last=False, epochs=2)
    assert not source.dataset.dataset.loaded
    (loader := PartitionedLoader(source, batch_size=2, drop_last=False)).set_epoch(1)
    batches = list(loader)
    for step in (0, 3):
        rows = [list(dict.fromkeys((row[row > 0] // 100).tolist())) for row in batches[step]["input_ids"]]
        assert plan.samples(step, epoch=1) == rows
    whole = preview(source, world_size=1, batch_size=1).epochs[0]
    assert whole.padding == pytest.approx(1 - len(all_tokens(range(53))) / (32 * len(source.dataset)))


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_as_a_task_each_pass_holds_each_token_once(mix):
    rows = len(packed(19).dataset)
    loader = PartitionedLoader(MultiTask({"a": packed(19)}, steps_per_epoch=rows, mix=mix), batch_size=3)
    batches = [batch["batch"] for batch in loader]
    assert tokens_in(batches) == sorted(3 * all_tokens(range(19)))
    plan = preview(loader.source, world_size=1, batch_size=3)
    assert plan.samples(4) == [
        ("a", (row[row % 100 > 0] // 100).unique_consecutive().tolist()) for row in batches[4]["input_ids"]
    ]
    assert plan.epochs[0].unique == rows


def test_the_audit_does_not_take_a_workers_seeding_of_documents_for_a_fault():
    data = PartitionedDataModule(packed(), batch_size=2, collate_fn=rows_as_numbers, num_workers=1)
    fit(data, callbacks=[audit := PartitionAudit()])
    assert audit.report.passes[0].checks["reseeding"].status == "passed"


def test_the_audit_finds_documents_that_are_in_both_splits():
    documents = Documents(40)
    train, val = (Packed(Subset(documents, r), 32, lengths=lengths_of(r)) for r in (range(30), range(25, 40)))
    with pytest.raises(DataLeakError, match="5 samples"):
        fit(PartitionedDataModule(train, val, batch_size=2, collate_fn=rows_as_numbers), callbacks=[PartitionAudit()])


class Opened(Documents):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return [self.offset + self.epoch] * length_of(index)


def open_it(_):
    get_worker_info().dataset.offset = 50


def test_workers_and_set_epoch_reach_the_users_dataset():
    source = Packed(Opened(9), 32, lengths=lengths_of(range(9)))
    loader = PartitionedLoader(source, batch_size=1, num_workers=1, worker_init_fn=open_it, persistent_workers=True)
    assert [set(tokens_in(loader)) for _ in range(2)] == [{50}, {51}]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ([], "is an empty document"),
        ({"input_ids": [1, 2], "labels": [1]}, "has fields of unequal length: {'input_ids': 2, 'labels': 1}"),
        ({"input_ids": [1, 2], "text": "ab"}, "has one str for 'text'"),
        ({"input_ids": [1, 2], "id": 7}, "has one int for 'id'"),
        ({"input_ids": [1, 2], "attention_mask": [1, 0]}, "has an attention_mask that is not all ones"),
        ({"input_ids": [1, 2], "position_ids": [0, 1]}, "has a field 'position_ids'"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "has the fields"),
        (["a", "b"], "has values of the type <U1"),
        (torch.ones(2, 3), r"has 'input_ids' of shape \(2, 3\)"),
    ],
)
def test_a_faulty_document_is_named(sample, message):
    samples = [[1, 2, 3], [1, 2, 3], sample]
    with pytest.raises(ValueError, match=f"Sample 2 {message}"):
        one_batch(samples, 8, [3, 3, 2])
    with pytest.raises(StreamError, match=f"Record 2 of the stream {message}"):
        list(PartitionedLoader(Packed(Stream(samples, shuffle_buffer=0), 8), batch_size=1))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: one_batch([[1], [1, 2]], 8, [1, 3]), ValueError, "Sample 1 has 2 tokens, but lengths gives 3"),
        (lambda: Packed([[1], []], 8, lengths=[1, 0]), ValueError, "Sample 1 is an empty document"),
        (lambda: Packed([[1], [2]], 8, lengths=[1]), ValueError, "one for each sample"),
        (lambda: packed(on_oversize="raise"), ValueError, "Sample 3 has 22 tokens, over max_length=16"),
        (lambda: Packed([[1]], 8), TypeError, "give lengths="),
        (lambda: Packed(Stream([[1]]), 8, lengths=[1]), TypeError, "Leave lengths out"),
        (lambda: packed(max_length=0), ValueError, "max_length"),
        (lambda: packed(pad_value=None), TypeError, "any token will do"),
        (lambda: one_batch([[1]], 2, [1], pad_value={"ids": 1}), ValueError, r"pad_value names \['ids'\]"),
        (lambda: Packed(MultiTask({"a": [[1]]}), 8), TypeError, "put a Packed in each task"),
        (lambda: Bucketed(Packed(Stream([[1]]), 8), len, max_tokens=8), TypeError, "got the source Packed"),
        (lambda: PartitionedSampler(packed()), TypeError, "not the source Packed. Give the source to"),
        (lambda: Weighted(packed(), [1]), TypeError, "got the source Packed. Give it to the DataModule"),
        (lambda: PartitionedLoader(packed(3), batch_size=8), ValueError, "An epoch of 2 rows"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_rows_of_other_lengths_cannot_share_a_batch():
    source = MultiTask({"a": packed(), "b": packed(max_length=8)}, mix="sample")
    with pytest.raises(ValueError, match=r"same fields and max_length.*mix='step'"):
        list(PartitionedLoader(source, batch_size=8))
