"""Random sources, layouts, Trainer options and checkpoints. A resumed run is compared with the unbroken one, and both
with a plain count of the samples. ``DIFFERENTIAL_CASES=1000`` runs more of them."""

import os
import random
import warnings
from collections import Counter
from dataclasses import dataclass

import lightning as L
import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

from lightning_distpart import MultiTask, PartitionedDataModule, PartitionWarning, Stream
from tests.ranks import run_ranks
from tests.streams import ids_in, numbers
from tests.toys import Recorder, fit
from tests.trainer.test_resume import HOOKS

# A sample is its task's number times TASK, plus its pass's number times PASS, plus its id.
TASK, PASS = 10**8, 10**4
AHEAD_WITH_WORKERS = (371, 661, 779)  # a presplit stream with two workers is saved just after a pass has begun
KINDS = ("indexed", "plain", "own state", "presplit", "shards", "shards", "sized", "counted")


class Labelled:
    def __init__(self, task, counts):
        self.task, self.counts, self.epoch = task, counts, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def labelled(self, ids):
        return [self.task * TASK + self.epoch * PASS + number for number in ids]


class Indexed(Labelled):
    def __len__(self):
        return sum(self.counts)

    def __getitem__(self, index):
        return self.task * TASK + ids_in(self.counts)[index]


class Plain(Labelled, IterableDataset):
    def __iter__(self):
        return iter(self.labelled(random.sample(ids_in(self.counts), sum(self.counts))))


class OwnState(Labelled, IterableDataset):
    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for sample in self.labelled(ids_in(self.counts))[self.done :]:
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Presplit(Labelled, IterableDataset):
    def __iter__(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        return iter(self.labelled(numbers((rank, self.counts[rank]))))


class Shards(Labelled):
    def __call__(self, shard):
        return self.labelled(numbers(shard))


@dataclass
class Part:
    kind: str
    counts: list
    buffer: int
    on_exhausted: str
    open_shards: int | None

    @property
    def is_split(self):
        return self.kind in ("presplit", "shards", "sized", "counted")

    def source(self, task, **options):
        if self.kind == "indexed":
            return Indexed(task, self.counts)
        options |= {"shuffle_buffer": self.buffer, "on_exhausted": self.on_exhausted}
        if self.kind in ("plain", "own state", "presplit"):
            kind = {"plain": Plain, "own state": OwnState, "presplit": Presplit}[self.kind]
            return Stream(kind(task, self.counts), presplit=kind is Presplit, **options)
        sizes = {"shards": None, "sized": self.counts, "counted": "count"}[self.kind]
        read = Shards(task, self.counts)
        return Stream.from_shards(
            list(enumerate(self.counts)), read, sizes=sizes, open_shards=self.open_shards, **options
        )


class Case:
    def __init__(self, seed):
        chance = random.Random(seed)
        pick = chance.choice
        self.seed, self.ranks, self.workers = seed, pick([1, 2, 2, 3]), pick([0, 0, 1, 2])
        self.batch_size, self.drop_last = pick([2, 3, 4]), pick([True, False])
        self.form = pick(["finite", "steps", "step", "sample"])
        kinds = [k for k in KINDS if (k, self.form) not in (("indexed", "steps"), ("presplit", "sample"))]
        self.parts = [self.part(chance, pick(kinds)) for _ in range(2 if self.form in ("step", "sample") else 1)]
        self.steps, self.manual = chance.randint(5, 14), chance.random() < 0.15
        self.options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": pick([0, 0, 1, 2])}
        self.options["accumulate_grad_batches"] = 1 if self.manual else pick([1, 1, 2, 3])
        self.options |= pick([{}, {}, {"limit_train_batches": 4}, {"val_check_interval": 1}])
        if self.workers:  # each validation would start them anew, which takes long
            self.options.pop("val_check_interval", None)
        self.save_at = chance.random()
        self.resumed_on = self.ranks, self.workers
        if chance.random() < 0.4:
            has_presplit = any(part.kind == "presplit" for part in self.parts)
            self.resumed_on = self.ranks if has_presplit else pick([1, 2, 3]), pick([0, 1, 2])
        self.virtual_devices = None
        self.persistent = chance.random() < 0.8  # mostly, because starting workers takes most of a case's time

    def part(self, chance, kind):
        counts = [chance.randint(14, 30), *(chance.choice([0, 1, 5, 8, 13]) for _ in range(chance.randint(0, 5)))]
        if kind == "presplit":
            counts = [chance.randint(5, 24) for _ in range(self.ranks)]
        pick = chance.choice
        return Part(kind, counts, pick([0, 0, 8]), pick(["share", "share", "repeat"]), pick([None, None, 3]))

    def data(self, workers):
        if self.form == "finite":
            source = self.parts[0].source(0)
        elif self.form == "steps":
            source = self.parts[0].source(0, steps_per_epoch=self.steps)
        else:
            tasks = {task: part.source(task) for task, part in enumerate(self.parts)}
            source = MultiTask(tasks, weights=lambda epoch: [2, epoch], steps_per_epoch=self.steps, mix=self.form)
        options = {"batch_size": self.batch_size, "drop_last": self.drop_last, "seed": self.seed}
        options["virtual_devices"] = self.virtual_devices
        options["persistent_workers"] = self.persistent and workers > 0
        return PartitionedDataModule(source, range(6), num_workers=workers, **options)


class Model(Recorder):
    def __init__(self, manual):
        super().__init__()
        self.automatic_optimization = not manual

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch["batch"] if isinstance(batch, dict) else batch, batch_idx)
        if self.automatic_optimization:
            return loss
        (optimizer := self.optimizers(use_pl_optimizer=False)).zero_grad()
        self.manual_backward(loss)
        optimizer.step()


class SavesOnce(L.Callback):
    """Saves at the ``target``-th hook, and notes how many batches the weights then rest on."""

    def __init__(self, target, manual, in_turns):
        self.calls, self.target, self.manual, self.kept = 0, target, manual, None
        for hook in HOOKS:
            if hook != "on_train_batch_start" or not in_turns:  # there the ranks may have unequal numbers of calls
                setattr(self, hook, self.note)

    def note(self, trainer, module, *_):
        self.calls += 1
        if self.calls in (1, self.target):  # the first, for a run that ends sooner
            trainer.save_checkpoint("saved.ckpt")
            stepped = sum(step < trainer.global_step for _, _, step in module.places)
            self.kept = len(module.trained) if self.manual else stepped


def train(case, ranks, workers, path=None):
    def job(rank):
        warnings.filterwarnings("ignore", category=PartitionWarning)
        saver = SavesOnce(1 + int(case.save_at * 50), case.manual, case.virtual_devices)
        model = fit(case.data(workers), Model(case.manual), path, callbacks=[] if path else [saver], **case.options)
        steps = [(epoch, batch) for (epoch, _, _), batch in zip(model.places, model.trained, strict=True)]
        return steps, model.weights, saver.kept

    steps, weights, kept = zip(*run_ranks(ranks, job, timeout=60), strict=True)
    assert case.virtual_devices or len(set(map(len, steps))) == 1
    return list(steps), weights[0], kept[0]


def assert_counts(case, runs):
    """``runs`` holds each rank's steps, of the run that ends last and of any before it."""
    most_ranks, everything = max(map(len, runs)), [step for run in runs for rank in run for step in rank]
    for task, part in enumerate(case.parts):
        samples = [(epoch, n % TASK) for epoch, batch in everything for n in batch if n // TASK == task]
        if case.form == "finite":
            for epoch in range(3):
                assert_finite_pass(case, part, [n % PASS for e, n in samples if e == epoch], most_ranks)
        elif part.kind == "indexed":
            counts = Counter(dict.fromkeys(ids_in(part.counts), 0)) + Counter(n for _, n in samples)
            assert max(counts.values(), default=0) - min(counts[n] for n in ids_in(part.counts)) <= 1
        else:
            assert_running_passes(part, [n for _, n in samples])


def assert_finite_pass(case, part, ids, ranks):
    repeats = part.on_exhausted == "repeat" and part.kind in ("shards", "presplit")
    step = ranks * case.batch_size
    assert set(ids) <= set(ids_in(part.counts))
    assert repeats or len(ids) - len(set(ids)) <= (0 if case.drop_last else step - 1)
    if "limit_train_batches" not in case.options:
        assert sum(part.counts) - len(set(ids)) <= (0 if repeats else most_dropped(case, part, ranks))


def assert_running_passes(part, samples):
    assert len(set(samples)) == len(samples)
    by_pass = Counter(n // PASS for n in samples)
    assert all(by_pass[number] == sum(part.counts) for number in range(max(by_pass, default=0)))


def most_dropped(case, part, ranks):
    if case.drop_last:
        return ranks * case.batch_size - 1
    return ranks - 1 if part.kind in ("sized", "counted") else 0


@pytest.mark.sweep(every=7)
@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("DIFFERENTIAL_CASES", 24))), *AHEAD_WITH_WORKERS}))
def test_a_resumed_run_is_the_unbroken_one_and_both_count_right(seed):
    case = Case(seed)
    unbroken, weights, kept = train(case, case.ranks, case.workers)
    assert_counts(case, [unbroken])
    resumed, resumed_weights, _ = train(case, *case.resumed_on, "saved.ckpt")
    if case.resumed_on == (case.ranks, case.workers):
        assert resumed == [rank[kept:] for rank in unbroken] and resumed_weights == weights
    assert_counts(case, [[rank[:kept] for rank in unbroken], resumed])


def by_virtual_device(steps_of_ranks, devices):
    """A rank takes its devices from the last to the first."""
    found = {}
    for rank, steps in enumerate(steps_of_ranks):
        own = range(rank, devices, len(steps_of_ranks))[::-1]
        found |= {device: steps[turn :: len(own)] for turn, device in enumerate(own)}
    return [found[device] for device in range(devices)]


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFERENTIAL_CASES", 12))))
def test_with_virtual_devices_it_is_the_same_run_on_other_ranks_and_workers(seed):
    case, pick = Case(seed), random.Random(f"virtual {seed}").choice
    devices = case.virtual_devices = pick([2, 3, 4])
    case.manual, case.batch_size = False, 2
    for part in (part for part in case.parts if part.kind == "presplit"):
        part.kind, part.counts = "shards", [20, *part.counts]
    before, after = ((pick([n for n in (1, 2, 3) if n <= devices]), pick([0, 0, 1, 2, 3])) for _ in range(2))
    if before[1] or after[1]:
        case.options.pop("val_check_interval", None)
    unbroken, weights, kept = train(case, *before)
    resumed, resumed_weights, _ = train(case, *after, "saved.ckpt")
    unbroken, steps_kept = by_virtual_device(unbroken, devices), kept // len(range(0, devices, before[0]))
    assert by_virtual_device(resumed, devices) == [device[steps_kept:] for device in unbroken]
    assert resumed_weights == weights
    assert_counts(case, [unbroken])
