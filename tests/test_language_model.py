"""The language-model example, run as a user runs it."""

import math
import os
import re
import shutil
import signal
from pathlib import Path
from random import Random

import lightning as L
import pytest
import torch

from benchmarks.picture import losses
from lightning_distpart.examples import language_model as example
from tests.ranks import run_python


@pytest.fixture
def folders():
    random = Random(0)
    for name, words in {"animals": ["cat", "dog", "heron"], "numbers": ["1", "22", "333"]}.items():
        Path(name).mkdir()
        for number in range(9):
            texts = (" ".join(random.choices(words, k=random.randint(1, 25))) for _ in range(40))
            Path(name, f"{number}.txt").write_text("\n\n".join(texts))
    return ["animals", "numbers"]


def train(*arguments):
    code, output = run_python("-m", example.__name__, *arguments)
    assert code == 0 and "PartitionAudit (fit): no findings." in output, output
    return {name: float(loss) for name, loss in re.findall(r"validation loss on (\w+) is (\S+)", output)}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_that_goes_on_with_other_devices_equals_an_unbroken_one(folders):
    unbroken = train(*folders, "--devices=1", "--steps=12", "--output=unbroken")
    train(*folders, "--devices=4", "--steps=5", "--output=resumed")
    resumed = train(*folders, "--devices=3", "--steps=12", "--output=resumed")
    curve = losses(Path("unbroken"))
    assert list(curve) == list(range(12)) and curve[11] < curve[0] - 1
    assert losses(Path("resumed")) == curve
    assert resumed == pytest.approx(unbroken, abs=2e-4) and list(resumed) == folders

    code, output = run_python("-m", example.__name__, "animals", "--devices=1", "--output=resumed")
    assert code and "The saved run is on ['animals', 'numbers'], not ['animals']" in output

    # The reference scores each held-out line by itself, with no packing and no loader.
    model = example.LanguageModel(folders).eval()
    model.load_state_dict(torch.load("resumed/last.ckpt", weights_only=True)["state_dict"])
    rows = [torch.tensor([[*text, 256]]) for text in Path("numbers/0.txt").read_bytes().split(b"\n\n")]
    sums = []
    for row in rows:
        batch = {"input_ids": row, "position_ids": torch.arange(row.numel())[None], "seq_idx": torch.zeros_like(row)}
        sums.append(torch.nn.functional.cross_entropy(model.gpt(batch)[0, :-1], row[0, 1:], reduction="sum").item())
    assert resumed["numbers"] == pytest.approx(math.fsum(sums) / sum(row.numel() - 1 for row in rows), abs=1e-4)


def options_for(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["example", *arguments])
    return example.parse_options()


def test_the_default_text_needs_no_download(monkeypatch):
    data = example.make_data(options_for(monkeypatch))
    assert set(next(iter(data.train_dataloader()))["task"]) <= set(data.val) == {"code", "prose"}


def test_empty_files_and_other_kinds_are_not_shards(folders, monkeypatch):
    Path("animals/.empty.txt").touch()
    Path("animals/.DS_Store").write_bytes(b"\0")
    assert len(options_for(monkeypatch, "animals").files["animals"]) == 9


@pytest.mark.parametrize("given", [["missing"], ["animals", "animals"]])
def test_folders_that_cannot_be_domains_are_refused(folders, given, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        options_for(monkeypatch, *given)
    assert f"{given[0]} needs a name of its own, and 2 or more *.txt files" in capsys.readouterr().err


class Lives(L.Callback):
    pass


class Dies(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 23:
            os.killpg(0, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_yaml_file_trains_two_stages_and_a_killed_run_resumes_on_another_count_with_equal_bits():
    def fit(*arguments):
        code, output = run_python("-m", "lightning_distpart.examples.stages", "fit", *arguments)
        return code, output, torch.load("runs/stages/last.ckpt", weights_only=True)

    short = ["--trainer.max_steps=40", "--data.train.schedule={0: {code: 1}, 30: {code: 1, prose: 3}}"]
    short += ["--data.global_batch_size=8"]
    code, output, unbroken = fit(*short, "--trainer.devices=1")
    assert code == 0, output
    shutil.rmtree("runs/stages")
    code, _, stopped = fit(*short, "--trainer.callbacks+=tests.test_language_model.Dies")
    assert code == -signal.SIGKILL and stopped["global_step"] == 20
    Path("saved.yaml").write_text(Path("runs/stages/version_0/config.yaml").read_text().replace(".Dies", ".Lives"))
    code, output, resumed = fit("--config=saved.yaml", "--trainer.devices=3", "--ckpt_path=runs/stages/last.ckpt")
    assert code == 0 and resumed["global_step"] == 40, output
    assert all(weights.equal(unbroken["state_dict"][name]) for name, weights in resumed["state_dict"].items())
    counted, again = (one["lightning_distpart run"]["tokens"] for one in (unbroken, resumed))
    assert counted == again and counted["rows"] == {"code": 260, "prose": 60}
    assert counted["tokens"] == pytest.approx({"code": 260 * 128, "prose": 60 * 128}, rel=0.1)  # shards end in padding
