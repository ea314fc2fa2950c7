"""Every source can be built from a LightningCLI config, and the saved config runs again."""

import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_distpart import CustomSource, PartitionedDataModule
from lightning_distpart.graph import Graph
from tests.audit.projects import AnyBatch


def call(name, **arguments):
    return {"class_path": name if name[0].islower() else f"lightning_distpart.{name}", "init_args": arguments}


class Backwards(CustomSource):
    def order(self, seed, epoch):
        return range(self.num_samples)[::-1]


class Model(AnyBatch):
    def __init__(self):
        super().__init__()


def load():
    return range(8)


def lines(shard):
    return range(shard)


def ring() -> Graph:
    return Graph([[0, 1, 2, 3], [1, 2, 3, 0]])


HERE = "tests.trainer.test_yaml"
DATA = call("tests.toys.Noisy", size=8)
BITS = [0, 1] * 4
FILES = call("Stream.from_files", pattern="*.jsonl", shuffle_buffer=4)
SOURCES = {
    "weighted": call("Weighted", dataset=DATA, weights=BITS),
    "bucketed": call(
        "MultiTask",
        tasks={
            "a": call(
                "Bucketed",
                dataset=call("Balanced", dataset=DATA, labels=BITS, proportions=[1, 3]),
                lengths=[2] * 8,
                max_tokens=4,
            ),
            "b": call(
                "Bucketed",
                dataset=call("Stream", iterable=f"{HERE}.load"),
                lengths="tests.documents.length_of",
                max_tokens=30,
            ),
            "c": call(
                "Task",
                source=call("Grouped", dataset=call("Uniform", dataset=DATA, shuffle=False), keys=BITS),
                batch_size=4,
            ),
            "d": call("MultiTask", tasks={"e": call(f"{HERE}.Backwards", dataset=DATA), "f": DATA}),
            "g": call("Packed", data=[[1, 2]] * 8, max_length=4, lengths=[2] * 8, pad_value={"input_ids": 9}),
        },
        weights={"a": 1, "b": 1, "c": 1, "d": 2, "g": 1},
        steps_per_epoch=6,
    ),
    "several": {
        "files": call("Packed", data=FILES, max_length=4),
        "shards": call("Stream.from_shards", shards=[4, 5], read=f"{HERE}.lines", sizes="count"),
        "rebalanced": call(
            "Stream",
            iterable=[0, 1, 1, 0],
            rebalance=call("Rebalance", label="builtins.int", proportions={0: 1, 1: 1}, method="over"),
        ),
    },
    "scattered": call("Scattered", load=f"{HERE}.load"),
    "graph": call("lightning_distpart.graph.Neighbors", graph=call(f"{HERE}.ring"), nodes=[0, 1, 2], fanouts=[2]),
}


def run(train, *overrides):
    Path("a.jsonl").write_text("\n".join(json.dumps([n + 1] * 4) for n in range(8)))
    quiet = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, "enable_progress_bar": False}
    data = {"train": train, "val": {"one": DATA}, "batch_size": 2}
    config = {"seed_everything": 0, "trainer": quiet | {"enable_model_summary": False}, "data": data}
    Path("given.yaml").write_text(yaml.dump(config))
    return fit("given.yaml", *overrides)


def fit(config, *overrides):
    return LightningCLI(Model, PartitionedDataModule, args=["fit", f"--config={config}", *overrides]).model.batches


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.sweep(every=5)
def test_the_saved_config_runs_again(name):
    batches = run(SOURCES[name])
    assert "Unable to serialize" not in Path("lightning_logs/version_0/config.yaml").read_text()
    assert batches and str(fit("lightning_logs/version_0/config.yaml")) == str(batches)


@pytest.mark.slow
def test_a_nested_value_can_be_overridden_and_a_typo_is_named(capsys):
    train = call("MultiTask", tasks={"text": call("Packed", data=FILES, max_length=4)}, weights=[1], steps_per_epoch=1)
    (batch,) = run(train, "--data.train.tasks.text.max_length=8")
    assert batch["batch"]["input_ids"].shape == (2, 8)
    with pytest.raises(SystemExit):
        run(train, "--data.train.tasks.text.data.shufle_buffer=8")
    assert "shufle_buffer" in capsys.readouterr().err
