"""Libraries that bring samplers and collators for map-style data."""

from functools import partial

import datasets
import lhotse
import numpy as np
import pandas as pd
import tokenizers
import torch
import torch_geometric
import transformers
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler
from lhotse.testing.dummies import dummy_cut
from pytorch_forecasting import TimeSeriesDataSet
from pytorch_metric_learning.samplers import HierarchicalSampler, MPerClassSampler
from sentence_transformers.base.sampler import GroupByLabelBatchSampler, NoDuplicatesBatchSampler
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

from tests.ecosystem.runs import SetUp

SIZE = 32
ROWS = [{"id": number, "x": torch.tensor([number / 2])} for number in range(SIZE)]


def m_per_class(rank):
    sampler = MPerClassSampler(np.arange(SIZE) % 8, m=2, batch_size=4, length_before_new_iter=SIZE)
    return DataLoader(ROWS, batch_size=4, sampler=sampler)


def hierarchical(rank):
    labels = np.stack([np.arange(SIZE) % 8, np.arange(SIZE) % 4], axis=1)
    sampler = HierarchicalSampler(labels, batch_size=4, samples_per_class=2, batches_per_super_tuple=2)
    return DataLoader(ROWS, batch_sampler=sampler)


def masking_collator():
    words = ["[PAD]", "[UNK]", "[MASK]", *map(str, range(20))]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="[UNK]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)


def sentences(rank, sampler=None, **options):
    rows = [{"id": n, "input_ids": [3 + (n + place) % 20 for place in range(4 + n % 7)]} for n in range(SIZE)]
    order = {"sampler": sampler(batch_size=4, dataset=rows)} if sampler else {"shuffle": True}
    return DataLoader(rows, batch_size=4, collate_fn=masking_collator(), **order, **options)


def pairs(rank, kind):
    columns = {"id": range(SIZE), "text": [f"text {n}" for n in range(SIZE)], "label": [n % 4 for n in range(SIZE)]}
    dataset = datasets.Dataset.from_dict(columns)
    sampler = kind(dataset, batch_size=4, drop_last=False, valid_label_columns=["label"], generator=torch.Generator())
    return DataLoader(dataset, batch_sampler=sampler)


def table_rows(rank):
    dataset = datasets.Dataset.from_dict({"id": range(SIZE), "x": np.arange(SIZE) / 2}).with_format("torch")
    return DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2)


def graphs(rank, **options):
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    listed = [torch_geometric.data.Data(x=torch.full((3 + n % 3, 2), n / 2), edge_index=ring, y=n) for n in range(SIZE)]
    return torch_geometric.loader.DataLoader(listed, batch_size=4, shuffle=True, **options)


def time_series(rank, **options):
    frame = pd.DataFrame([{"series": s, "time": t, "value": s + t / 8} for s in range(8) for t in range(8)])
    dataset = TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=4,
        max_prediction_length=1,
        time_varying_unknown_reals=["value"],
    )
    return dataset.to_dataloader(train=True, batch_size=4, **options)


def windows(batch):
    return batch[0]["groups"][:, 0] * 8 + batch[0]["decoder_time_idx"][:, 0]


class Utterances(Dataset):
    """As lhotse's datasets are, it is indexed by a batch of cuts."""

    def __getitem__(self, cuts):
        return {"id": torch.tensor([int(cut.id[-4:]) for cut in cuts]), "seconds": [cut.duration for cut in cuts]}


def speech(rank, kind, **options):
    cuts = lhotse.CutSet.from_cuts(dummy_cut(n, duration=1.0 + n % 2) for n in range(SIZE))
    return DataLoader(Utterances(), sampler=kind(cuts, max_cuts=4, shuffle=True, **options), batch_size=None)


# Lightning cannot put its sampler into these batch samplers, and tells the user to turn it off.
unsplit = partial(SetUp, use_distributed_sampler=False, healthy=False)
graph_batches = {"ids": lambda batch: batch.y, "contents": lambda batch: batch.to_dict()}

SETUPS = [
    SetUp("pytorch-metric-learning", "`MPerClassSampler`", m_per_class, draws=True),
    unsplit("pytorch-metric-learning", "`HierarchicalSampler`", hierarchical, draws=True),
    SetUp("transformers", "`DataCollatorForLanguageModeling`, 2 workers", partial(sentences, num_workers=2)),
    SetUp("transformers", "`LengthGroupedSampler`", partial(sentences, sampler=LengthGroupedSampler)),
    SetUp(
        "transformers", "`DistributedLengthGroupedSampler`", partial(sentences, sampler=DistributedLengthGroupedSampler)
    ),
    unsplit("sentence-transformers", "`NoDuplicatesBatchSampler`", partial(pairs, kind=NoDuplicatesBatchSampler)),
    unsplit("sentence-transformers", "`GroupByLabelBatchSampler`", partial(pairs, kind=GroupByLabelBatchSampler)),
    SetUp("datasets", "`Dataset`, 2 workers", table_rows),
    SetUp("torchdata", "`StatefulDataLoader`", lambda rank: StatefulDataLoader(ROWS, batch_size=4, shuffle=True)),
    SetUp("torch-geometric", "`DataLoader`", graphs, **graph_batches),
    SetUp("pytorch-forecasting", "`to_dataloader`", time_series, windows),
    unsplit(
        "pytorch-forecasting",
        '`batch_sampler="synchronized"`',
        partial(time_series, batch_sampler="synchronized"),
        windows,
    ),
    SetUp("lhotse", "`SimpleCutSampler`", partial(speech, kind=SimpleCutSampler), use_distributed_sampler=False),
    SetUp(
        "lhotse",
        "`DynamicBucketingSampler`",
        partial(speech, kind=DynamicBucketingSampler, num_buckets=2),
        use_distributed_sampler=False,
    ),
]
