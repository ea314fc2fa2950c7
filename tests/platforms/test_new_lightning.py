"""A Lightning that has renamed something is refused at the start of a run."""

import ast
import re
from pathlib import Path

import pytest
from lightning.pytorch.loops import fetchers
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from torch.utils.data import DataLoader

from lightning_distpart import PartitionAudit, PartitionedDataModule, SkipBadSteps
from lightning_distpart.trainer.internals import names
from tests.toys import Recorder, make_trainer

NOT_LIGHTNINGS = {
    "_replace",  # a named tuple's
    *("_loader", "_parallel_loader_kwargs"),  # torch_xla's
    *("_remove_autograd_hooks", "_get_ddp_logging_data", "_distributed_broadcast_coalesced", "_BatchNorm"),  # torch's
}


def test_every_private_name_that_is_used_is_checked():
    checked = set(re.findall(r"\w+", Path(names.__file__).read_text()))
    used = set()
    for path in Path(names.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
            if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name):
                used.add(name)
    assert len(used) > 30 and not used - checked - NOT_LIGHTNINGS


WAYS_IN = {
    "DataModule": lambda: (PartitionedDataModule(range(4), batch_size=2), {}),
    "Strategy": lambda: (DataLoader(range(4)), {"strategy": "ddp_partitioned"}),
    "audit": lambda: (DataLoader(range(4)), {"callbacks": [PartitionAudit()]}),
    "SkipBadSteps": lambda: (DataLoader(range(4)), {"callbacks": [SkipBadSteps()]}),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_name_that_is_only_assigned_to(way):
    data, options = WAYS_IN[way]()
    trainer, model = make_trainer(**options), Recorder()
    del trainer.fit_loop.epoch_loop._skip_next_val
    with pytest.raises(RuntimeError, match=r"lacks trainer.fit_loop.epoch_loop._skip_next_val. It supports .*2\.5\.0"):
        trainer.fit(model, data)
    assert not model.trained


def test_a_fetcher_without_its_batches(monkeypatch):
    monkeypatch.setattr(fetchers._PrefetchDataFetcher, "__init__", fetchers._DataFetcher.__init__)
    with pytest.raises(RuntimeError, match=r"lacks prefetcher\.batches"):
        make_trainer().fit(Recorder(), PartitionedDataModule(range(4), batch_size=2))


def test_a_method_that_is_wrapped(monkeypatch):
    monkeypatch.delattr(_LoggerConnector, "epoch_end_reached")
    with pytest.raises(RuntimeError, match=r"lacks trainer\._logger_connector\.epoch_end_reached"):
        make_trainer().fit(Recorder(), PartitionedDataModule(range(4), batch_size=2))
