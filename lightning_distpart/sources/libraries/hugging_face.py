"""One pass over a Hugging Face ``IterableDataset``.

Such a dataset is a tree of stages, which keep their place as they are read. Its own ``set_epoch`` changes memory that
forked readers share, and reshuffles what ``skip`` and ``take`` choose from. So each pass reads a private copy.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_distpart.data.foreign import is_from
from lightning_distpart.errors import warn
from lightning_distpart.sources.libraries.pass_settings import PassSettings

Stage = Any


def is_hugging_face_stream(value: object) -> bool:
    return is_from(value, "datasets", "IterableDataset")


def for_pass(dataset: Any, settings: PassSettings) -> Any:
    """Return a copy that gives this pass. Shuffles that were given no seed get one."""
    dataset = private_copy(dataset)
    pass_number = settings.number
    settings = replace(settings, shuffles_alike=bool(dataset._distributed))
    if getattr(dataset, "_shuffling", None):
        dataset._ex_iterable = _with_choices_fixed(dataset._ex_iterable)
    for number, shuffle in enumerate(shuffles_of(dataset)):
        if is_unseeded(shuffle.generator):
            shuffle.generator = np.random.default_rng(settings.at(number).shuffle_key)
    if pass_number and any(map(_chooses_by_position, stages_in(dataset._ex_iterable))):
        _reshuffle_the_same_rows(dataset, pass_number)
    else:
        dataset.set_epoch(pass_number)
    if hasattr(dataset, "_prepare_ex_iterable_for_iteration") and hasattr(dataset, "state_dict"):
        dataset._prepare_ex_iterable_for_iteration()  # or state_dict() would give the original's place until it is read
    return dataset


def private_copy(dataset: Any, root: Stage = None) -> Any:
    """Copy the dataset and its stages, or put ``root`` in their place. Data and the user's functions are shared."""
    private = object.__new__(type(dataset))  # copy.copy would give both the same __dict__
    vars(private).update(vars(dataset), _epoch=0)
    private._ex_iterable = _copied(dataset._ex_iterable if root is None else root)
    if getattr(dataset, "_shuffling", None):
        private._shuffling = copy.copy(dataset._shuffling)
    return private


def inputs_of(stage: Stage) -> list[Stage]:
    return [stage.ex_iterable] if hasattr(stage, "ex_iterable") else list(getattr(stage, "ex_iterables", ()))


def with_inputs(stage: Stage, inputs: list[Stage]) -> Stage:
    stage = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        (stage.ex_iterable,) = inputs
    elif inputs:
        stage.ex_iterables = inputs
    return stage


def stages_in(stage: Stage, *, until: Callable[[Stage], bool] = lambda _: False) -> Iterator[Stage]:
    """Yield the stage and all that it reads from, except for what a stage that meets ``until`` reads from."""
    yield stage
    if not until(stage):
        for inner in inputs_of(stage):
            yield from stages_in(inner, until=until)


def is_stage(stage: Stage, *names: str) -> bool:
    return type(stage).__name__.startswith(names)


def shuffles_of(dataset: Any) -> list[Any]:
    """Return all that hold a ``generator`` and change only the order of the dataset's rows, not which they are."""
    stages = list(stages_in(dataset._ex_iterable, until=_chooses_by_position))
    if not _filters_by_position(dataset):
        # Older versions keep the last shuffle's generator on the dataset too, and apply it when a pass starts.
        stages.append(getattr(dataset, "_shuffling", None))
    return [stage for stage in stages if hasattr(stage, "generator")]


def is_unseeded(generator: Any) -> bool:
    """Whether the generator stands where the system's entropy put it. That has 128 bits, unlike a person's seed."""
    bits = generator.bit_generator
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    if not isinstance(entropy, int) or entropy < 2**96 or not isinstance(bits, np.random.PCG64):
        return False
    # Under NumPy 1 any copy of a generator has new entropy, which its state does not come from.
    return bits.state == np.random.PCG64(entropy).state


def _copied(stage: Stage) -> Stage:
    return with_inputs(stage, list(map(_copied, inputs_of(stage))))


def _is_filter_by_position(stage: Stage) -> bool:
    return is_stage(stage, "FilteredExamples") and stage.with_indices


def _filters_by_position(dataset: Any) -> bool:
    return any(map(_is_filter_by_position, stages_in(dataset._ex_iterable)))


def _chooses_by_position(stage: Stage) -> bool:
    """Whether the stage would keep other rows if its input came in another order."""
    return is_stage(stage, "SkipExamples", "TakeExamples") or _is_filter_by_position(stage)


def _with_choices_fixed(stage: Stage) -> Stage:
    """Older versions let each pass's generator through a skip() or take() that follows a shuffle. Apply its own."""
    stage = with_inputs(stage, list(map(_with_choices_fixed, inputs_of(stage))))
    if not getattr(stage, "block_sources_order_when_shuffling", True):
        if shuffles := [inner for inner in stages_in(stage) if is_stage(inner, "BufferShuffled")]:
            stage = stage.shuffle_data_sources(copy.deepcopy(shuffles[0].generator))
        stage.block_sources_order_when_shuffling = True
    return stage


def _reshuffle_the_same_rows(dataset: Any, epoch: int) -> None:
    """Do as ``set_epoch`` does, except to the input of a stage that chooses rows by position."""
    root = dataset._ex_iterable
    if _shuffles(stages_in(root)) and not _shuffles(stages_in(root, until=_chooses_by_position)):
        warn(
            "This dataset was shuffled before skip(), take() or filter(with_indices=True). That shuffle is the same in "
            "every pass, so that the same rows are kept. For a new order in each pass, add .shuffle(seed=0) after it."
        )
    if hasattr(dataset, "_shuffling"):  # an older version, whose set_epoch now stops at skip() and take()
        dataset.set_epoch(0 if _filters_by_position(dataset) else epoch)
        return
    if not _filters_by_position(dataset) and not any(map(_spreads_a_count, stages_in(root))):
        root = _with_shards_shuffled(root, epoch)
    dataset._ex_iterable = _with_generators_moved_on(root, epoch)


def _shuffles(stages: Iterator[Stage]) -> bool:
    return any(is_stage(stage, "BufferShuffled") for stage in stages)


def _spreads_a_count(stage: Stage) -> bool:
    """To shuffle its shards, a concatenation would skip or take a few rows of each, in place of the first ones."""
    if not is_stage(stage, "VerticallyConcatenated"):
        return False
    return any(_chooses_by_position(inner) and inner.num_shards > 1 for inner in stages_in(stage))


def _with_shards_shuffled(root: Stage, epoch: int) -> Stage:
    try:
        return root.shuffle_data_sources(np.random.default_rng(epoch))
    except Exception as error:
        if is_from(error, "datasets", "DataSourcesShufflingDisallowed"):  # which some versions fail to catch
            return root
        raise


def _with_generators_moved_on(stage: Stage, epoch: int) -> Stage:
    if _chooses_by_position(stage):
        return stage
    if hasattr(stage, "shift_rngs"):
        stage = stage.shift_rngs(epoch)
    return with_inputs(stage, [_with_generators_moved_on(inner, epoch) for inner in inputs_of(stage)])
