"""One pass over a WebDataset pipeline.

Its shuffles seed themselves from the clock or count the passes that they have seen, and its node splitter does what a
`Stream` does already. So each pass reads a copy in which those stages are replaced.
"""

import copy
import os
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from lightning_distpart.data.foreign import is_from
from lightning_distpart.order.keys import derive_key
from lightning_distpart.sources.libraries.pass_settings import PassSettings

Stage = Any
# WebDataset draws a seed of up to 10**6. One below 2100 is far likelier to be a person's, such as 42, 1234 or a year.
_DRAWN_SEEDS = range(2100, 10**6 + 1)


def is_web_dataset(value: object) -> bool:
    return is_from(value, "webdataset", "DataPipeline", "RandomMix", "RoundRobin")


def for_pass(dataset: Any, settings: PassSettings) -> Any:
    """Return a copy that gives this pass."""
    private = copy.copy(dataset)
    if not is_from(dataset, "webdataset", "DataPipeline"):
        parts = enumerate(dataset.datasets)
        private.datasets = [_stage_for_pass(part, settings.at(place), None) for place, part in parts]
        return private
    if settings.is_shard and dataset.repetitions == sys.maxsize and dataset.nsamples <= 0:
        private.repetitions = 1  # a shard must end, or its reader would never get to the next
    private.pipeline = list(_stages_for_pass(dataset, settings))
    return private


def splits_by_rank(dataset: Any) -> bool:
    """Whether the library would give each rank samples of its own."""
    return any(
        _name(stage) in ("split_by_node", "resampled_") or is_from(stage, "webdataset", "ResampledShards")
        for stage in _stages_in(dataset)
    )


def is_sliced(dataset: Any) -> bool:
    """Whether ``slice`` cuts it short, which it does in each worker."""
    return any(getattr(stage, "f", None) is islice for stage in _stages_in(dataset))


def for_all_workers(dataset: Any, workers: int) -> Any:
    """Return a pipeline that gives what so many workers would together. ``with_epoch`` counts in each of them."""
    if workers <= 1 or not is_from(dataset, "webdataset", "DataPipeline") or dataset.nsamples <= 0:
        return dataset
    private = copy.copy(dataset)
    private.nsamples *= workers
    return private


def _stages_in(dataset: Any) -> Iterator[Stage]:
    """Yield the stages of a pipeline or the parts of a mix, and all that are within those."""
    if is_web_dataset(dataset):
        for stage in dataset.pipeline if is_from(dataset, "webdataset", "DataPipeline") else dataset.datasets:
            yield stage
            yield from _stages_in(stage)


def _stages_for_pass(dataset: Any, settings: PassSettings) -> Iterator[Stage]:
    stages = [stage for stage in dataset.pipeline if _name(stage) != "single_node_only"]
    if not settings.presplit:
        stages = [stage for stage in stages if _name(stage) != "split_by_node"]
    doubtful_seed = _doubtful_seed(dataset, settings)
    if 1 < dataset.repetitions < sys.maxsize:  # a stage that counts passes counts each repetition
        settings = replace(settings, number=settings.number * dataset.repetitions)
    for place, stage in enumerate(stages):
        own = settings
        later = stages[place + 1 :]
        if any(is_from(other, "webdataset", "Cached", "LMDBCached") for other in later):
            own = replace(own, number=0, key=0)  # whichever pass fills the cache must leave the same in it
        if dataset.nsamples > 0:
            own = replace(own, is_shard=False)  # with_epoch ends it
        if any(map(_may_split, later)):
            own = replace(own, shuffles_alike=True)
        yield _stage_for_pass(stage, own.at(place), doubtful_seed)


def _stage_for_pass(stage: Stage, settings: PassSettings, doubtful_seed: object) -> Stage:
    if is_web_dataset(stage):
        return for_pass(stage, settings)
    if _name(stage) == "split_by_node" and not isinstance(stage, partial):
        # A spawned worker has no process group, so there the library's own would give every rank everything.
        return partial(_share, settings.rank, settings.world_size)
    if _name(stage) == "resampled_":
        return partial(_resampled, settings, *stage.args, **stage.kw)
    if is_from(stage, "webdataset", "ResampledShards"):
        return _resampler_for_pass(copy.copy(stage), settings)
    if is_from(stage, "webdataset", "detshuffle"):
        stage = copy.copy(stage)
        if stage.seed == doubtful_seed:
            stage.seed = settings.shuffle_key
            stage.epoch = -1
        elif not settings.made_for_the_pass:
            stage.epoch += settings.number
        return stage
    has_doubtful_seed = doubtful_seed is not None and _shuffle_options(stage).get("seed") == doubtful_seed
    if not (has_doubtful_seed or _is_unrepeatable(stage, settings.made_for_the_pass)):
        return stage
    stage = copy.copy(stage)
    if _name(stage) == "_shuffle":
        options = _shuffle_options(stage)
        options.pop("seed", None)
        stage.args = ()
        stage.kw = {**options, "rng": random.Random(settings.shuffle_key)}
    elif is_from(stage, "webdataset", "SimpleShardList"):
        stage.seed = settings.shuffle_key
    else:
        stage.rng = random.Random(settings.shuffle_key)
    return stage


def _doubtful_seed(dataset: Any, settings: PassSettings) -> object:
    """Return the seed of ``shardshuffle`` if it is to be replaced.

    ``WebDataset()`` draws a missing seed from Python's global generator, and keeps no sign of that. It is kept where it
    is sure to be the same in every process, and the pipeline repeats itself as it is: checkpoints rely on that order.
    """
    seed = getattr(dataset, "seed", None)
    if any(_is_unrepeatable(stage, settings.made_for_the_pass) for stage in dataset.pipeline):
        return seed
    may_be_drawn = isinstance(seed, int) and seed in _DRAWN_SEEDS
    drawn_alike = settings.made_for_the_pass or "PL_GLOBAL_SEED" in os.environ  # which seed_everything sets
    return seed if may_be_drawn and not drawn_alike else None


def _is_unrepeatable(stage: Stage, made_for_the_pass: bool) -> bool:
    """Whether the stage is seeded by the clock or the system, or carries a generator from pass to pass."""
    if _name(stage) == "_shuffle":
        options = _shuffle_options(stage)
        if options.get("rng") is None:
            return options.get("seed") is None
        return isinstance(options["rng"], random.Random) and not made_for_the_pass
    if is_from(stage, "webdataset", "SimpleShardList"):
        return isinstance(stage.seed, float)  # seed=True takes the time
    if is_from(stage, "webdataset", "ResampledShards"):
        return not stage.deterministic
    return _name(stage) == "resampled_" or is_from(stage, "webdataset", "MultiShardSample")


def _resampler_for_pass(stage: Stage, settings: PassSettings) -> Stage:
    if not stage.deterministic:
        stage.deterministic = True
        stage.seed = settings.key_of_rank
        stage.epoch = -1
        stage.worker_seed = partial(int, 0)
    elif not settings.made_for_the_pass:
        stage.epoch += settings.number
    if _name(stage.worker_seed) == "pytorch_worker_seed":
        stage.worker_seed = partial(int, 1000 * settings.rank)  # what the library gives a rank's first worker
    if settings.is_shard and stage.nshards == sys.maxsize:
        stage.nshards = len(stage.urls)  # a shard must end, or its reader would never get to the next
    return stage


def _resampled(settings: PassSettings, *inputs: Any, n: int = sys.maxsize) -> Iterator[Any]:
    """Stand in for ``webdataset.resampled``, which takes no seed. The last input is the stage before."""
    items = list(inputs[-1])
    draws = inputs[0] if len(inputs) > 1 else n
    if settings.is_shard and draws == sys.maxsize:
        draws = len(items)
    # The global generator is seeded for the pass, and tells one repetition from the next.
    generator = random.Random(derive_key(settings.key_of_rank, "repetition", random.getrandbits(64)))
    return (generator.choice(items) for _ in range(draws))


def _share(rank: int, world_size: int, items: Iterable[Any]) -> Iterator[Any]:
    return islice(items, rank, None, world_size)


def _shuffle_options(stage: Stage) -> dict[str, Any]:
    if _name(stage) != "_shuffle":
        return {}
    return dict(zip(("bufsize", "initial", "rng", "seed", "handler"), stage.args, strict=False)) | stage.kw


def _may_split(stage: Stage) -> bool:
    """Whether the stage may keep a rank's share by position, so that all ranks must feed it in the same order."""
    if is_from(stage, "webdataset") and not is_from(stage, "webdataset", "FilterFunction"):
        return False
    return _name(stage) in ("", "split_by_node")


def _name(stage: Stage) -> str:
    """Return the name of the library's function that the stage runs, or "" if it runs none."""
    if is_from(stage, "webdataset", "FilterFunction"):
        stage = stage.f
    elif isinstance(stage, partial):
        stage = stage.func
    is_theirs = str(getattr(stage, "__module__", "")).partition(".")[0] == "webdataset"
    return getattr(stage, "__name__", "") if is_theirs else ""
