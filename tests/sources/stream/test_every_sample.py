"""With default options, a pass gives every sample once, apart from less than one step at its end."""

import itertools
import json
import os
import random
from collections import Counter

import pytest
import torch.distributed as dist

from lightning_distpart import (
    Bucketed,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Stream,
)
from tests.ranks import run_ranks
from tests.streams import ids_in, numbered_shards, numbers, sweep
from tests.toys import fit, flat, joined


def shards_of(counts, **options):
    starts = list(itertools.accumulate(counts, initial=0))
    return Stream.from_shards(list(map(range, starts, starts[1:])), iter, **options)


def presplit(sizes, **options):
    return Stream(
        lambda: range(sum(sizes[: dist.get_rank()]), sum(sizes[: dist.get_rank() + 1])), presplit=True, **options
    )


@sweep("workers", [0, 2], quick=[0])
@sweep(
    ("make", "sizes"),
    [(shards_of, [1200, 100, 80, 60, 60, 40]), (shards_of, [500] * 3), (presplit, [100, 700])],
    quick=[0, 2],
)
def test_a_fit_loses_no_tail(make, sizes, workers):
    def job(rank):
        data = PartitionedDataModule(make(sizes), batch_size=10, num_workers=workers)
        return fit(data, callbacks=[PartitionAudit()]).trained

    assert sorted(flat(joined(run_ranks(2, job)))) == list(range(sum(sizes)))


@sweep(
    ("sizes", "devices", "mix"),
    [([160] * 10, 8, "step"), ([160] * 10, 8, "sample"), ([700, 100, 100, 100], 2, "sample")],
    quick=[0, 2],
)
def test_a_task_repeats_nothing_before_its_pass_is_over(sizes, devices, mix):
    def job(rank):
        source = MultiTask({"a": shards_of(sizes)}, weights=[1], steps_per_epoch=sum(sizes) // 10 // devices, mix=mix)
        loader = PartitionedLoader(source, batch_size=10, virtual_devices=devices)
        return [flat(batch["batch"].tolist() for batch in loader) for _ in range(2)]

    for epoch in zip(*run_ranks(2, job), strict=True):
        assert sorted(flat(epoch)) == list(range(sum(sizes)))


@sweep("sizes", [[250, 6], [5, 3]], quick=[0])
def test_with_sizes_a_tail_goes_into_the_next_pass_too(sizes):
    def job(rank):
        loader = PartitionedLoader(shards_of(sizes, sizes=sizes, steps_per_epoch=sum(sizes) // 2), batch_size=15)
        return flat(batch.tolist() for batch in loader)

    assert Counter(flat(run_ranks(2, job))) == dict.fromkeys(range(sum(sizes)), 15)


def test_until_a_rank_runs_out_it_has_the_batches_of_stop():
    def job(rank):
        make = lambda **options: numbered_shards([90, 14, 33, 21, 8], shuffle_buffer=8, **options)  # noqa: E731
        return [
            [b.tolist() for b in PartitionedLoader(one, batch_size=4)] for one in (make(), make(on_exhausted="stop"))
        ]

    for shared, stopped in run_ranks(2, job):
        assert len(shared) == 20 > len(stopped) > 4 and shared[: len(stopped)] == stopped


@pytest.mark.slow
def test_without_drop_last_only_a_rank_that_would_have_no_sample_repeats_one():
    def job(rank):
        loaders = (PartitionedLoader(shards_of([size, 8, 4]), batch_size=4, drop_last=False) for size in range(20, 44))
        return [[batch.tolist() for batch in loader] for loader in loaders]

    for size, batches in enumerate(zip(*run_ranks(3, job), strict=True), 32):
        samples = flat(joined(batches))
        assert set(samples) == set(range(size)) and len(samples) <= size + 2


def test_ranks_that_stand_for_one_data_parallel_rank_get_the_same_batches():
    def job(rank):
        return [b.tolist() for b in PartitionedLoader(shards_of([6, 42]), batch_size=4, rank=rank // 2, world_size=2)]

    results = run_ranks(4, job)
    assert (
        results[0] == results[1] and results[2] == results[3] and sorted(flat(results[0] + results[2])) == [*range(48)]
    )


# A sample is its pass's number times PASS, plus its id.
PASS = 10**4


class Labelled:
    def __init__(self, counts):
        self.counts = counts

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, shard=None):
        rank = dist.get_rank() if dist.is_initialized() else 0
        return [PASS * self.epoch + number for number in numbers(shard or (rank, self.counts[rank]))]


def document(number):
    return [number] * (1 + number % 3)


def ids_of_batch(samples):
    if isinstance(samples[0], dict):
        return [number for row in samples for number in row["input_ids"][row["seq_idx"] >= 0].unique().tolist()]
    return [sample[0] if isinstance(sample, list) else sample for sample in samples]


class Case:
    """Random shard sizes and options, and a run that is stopped twice and goes on with other ranks and workers."""

    def __init__(self, seed):
        chance = random.Random(seed)
        pick = chance.choice
        self.form, self.wrap = (
            pick(["finite", "finite", "steps", "step", "sample"]),
            pick([None, None, Packed, Bucketed]),
        )
        self.wrap = None if (self.form, self.wrap) == ("sample", Bucketed) else self.wrap
        self.is_presplit = self.form != "sample" and chance.random() < 0.25
        self.virtual = None if self.is_presplit else pick([None, None, 2, 6])
        counts = [count for count in (1, 2, 3) if (self.virtual or 6) % count == 0]
        self.layouts = [(pick(counts), pick([0, 0, 0, 1, 2])) for _ in range(3)]
        if self.is_presplit or chance.random() < 0.3:
            self.layouts = [(self.layouts[0][0], pick([workers, self.layouts[0][1]])) for _, workers in self.layouts]
        others = self.layouts[0][0] - 1 if self.is_presplit else chance.randint(0, 7)
        self.counts = [chance.randint(60, 90), *(pick([0, 1, 5, 8, 13, 31]) for _ in range(others))]
        chance.shuffle(self.counts)
        self.buffer, self.batch_size, self.drop_last = pick([0, 8]), pick([1, 2, 3, 4]), pick([True, True, False])
        self.stops, self.seed = [chance.random(), chance.random()], seed

    def loader(self, workers):
        options = {"shuffle_buffer": self.buffer, "transform": self.wrap and document}
        options["steps_per_epoch"] = 10**4 if self.form == "steps" else None
        sizes = self.counts if self.seed % 4 == 0 and self.form != "finite" and not self.wrap else None
        source = Stream.from_shards(list(enumerate(self.counts)), Labelled(self.counts), sizes=sizes, **options)
        if self.is_presplit:
            source = Stream(Labelled(self.counts), presplit=True, **options)
        if self.wrap:
            source = Packed(source, 4) if self.wrap is Packed else Bucketed(source, len, max_tokens=6)
        if self.form in ("step", "sample"):
            source = MultiTask({"a": source}, weights=[1], steps_per_epoch=10**4, mix=self.form)
        options = {
            "seed": self.seed,
            "drop_last": self.drop_last,
            "virtual_devices": self.virtual,
            "num_workers": workers,
        }
        batch_size = None if self.wrap is Bucketed else self.batch_size
        return PartitionedLoader(source, batch_size=batch_size, collate_fn=ids_of_batch, **options)

    def run(self, layout, state):
        """Return each step's samples, device after device, and the state after it. It runs for 3 passes at most."""
        ranks, workers = layout
        turns = (self.virtual or ranks) // ranks

        def job(rank):
            loader, steps = self.loader(workers), []
            if state is not None:
                loader.load_state_dict(state)
            batches = (batch["batch"] if isinstance(batch, dict) else batch for batch in loader)
            for step in zip(*[batches] * turns, strict=True):
                steps.append((step, json.loads(json.dumps(loader.state_dict()))))
                if loader.sampler.plan.team().gather(max(flat(step)) >= 3 * PASS).count(True):
                    break
            return steps

        steps = list(zip(*run_ranks(ranks, job, timeout=60), strict=True))
        samples = [[step[device % ranks][0][device // ranks] for device in range(ranks * turns)] for step in steps]
        return samples, [step[0][1] for step in steps]

    def assert_counts(self, steps):
        everything, last_step = ids_in(self.counts), flat(steps[-1])
        counts = Counter(flat(flat(steps)))
        if self.form != "finite":
            assert max(counts.values()) == 1
            for number, step in enumerate(steps):  # a pass is over in the step in which the next begins
                later = flat(flat(steps[number + 1 :]))
                assert min(later, default=9 * PASS) // PASS >= max(flat(step)) // PASS
            assert {PASS * number + id_ for number in range(3) for id_ in everything} <= set(counts)
        elif self.drop_last:
            devices = self.virtual or self.layouts[-1][0]
            in_a_batch = {None: self.batch_size, Packed: 4 * self.batch_size, Bucketed: 6}[self.wrap]
            assert max(counts.values()) == 1 and set(counts) <= set(everything)
            assert len(everything) - len(counts) < devices * in_a_batch
        else:
            assert sorted(counts) == everything and {id_ for id_ in counts if counts[id_] > 1} <= set(last_step)


@sweep("seed", range(int(os.environ.get("DIFFERENTIAL_CASES", 30))), quick=range(6))
def test_random_shards_layouts_and_resumes_give_every_sample_once(seed):
    case, trained = Case(seed), []
    steps, states = case.run(case.layouts[0], None)
    for stop, before, layout in zip(case.stops, case.layouts, case.layouts[1:], strict=False):
        if len(steps) < 2:  # so the run ends on this layout
            case.layouts = [before]
            break
        kept = 1 + int(stop**0.5 * (len(steps) - 1))  # more often near the uneven end
        trained, unbroken = trained + steps[:kept], steps[kept:]
        steps, states = case.run(layout, states[kept - 1])
        assert steps == unbroken or not (layout == before or case.virtual)
    case.assert_counts(trained + steps)
