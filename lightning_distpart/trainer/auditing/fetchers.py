"""What the audit does at each fetch of a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.audit.auditor import LoaderAuditor
from lightning_distpart.audit.checks import passes
from lightning_distpart.audit.results import Verdict
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.trainer.hooks.reads import Relay
from lightning_distpart.trainer.internals.training import training_length

_FIRST_REVIEW = 4
_HAS_BATCH = 1
_HAS_RUN_OUT = 2


class EvaluationFetcher(Relay):
    """Counts evaluation batches. Ranks may take different numbers of steps there, so no step holds a collective."""

    def __init__(self, auditors: list[LoaderAuditor]) -> None:
        self._auditors = auditors

    def begin_pass(self, loaders: list[Any]) -> list[Any]:
        return [auditor.start_epoch(prefetched=bool) for auditor in self._auditors]


class TrainingFetcher(Relay):
    """Counts training batches. It makes sure that all ranks take each step, and has the first steps reviewed.

    Args:
        fail: Raises for a failed verdict of the ``steps`` check. It takes that in a dict, under the check's name.
        review: Judges the epoch so far.
    """

    def __init__(
        self,
        trainer: Trainer,
        auditors: list[LoaderAuditor],
        *,
        checks_steps: bool,
        fail: Callable[[dict[str, Verdict]], None],
        review: Callable[[], None],
    ) -> None:
        self._auditors = auditors
        self._trainer = trainer
        self._fail = fail
        self._review = review
        self._team = Team(trainer.world_size)
        known_equal = trainer.world_size == 1 or all(map(_has_equal_steps, auditors))
        self._polls = checks_steps and not known_equal
        # A review holds collectives, so it is safe only where all ranks are sure to come to the same step.
        self._may_review = checks_steps or known_equal
        # It holds no reference to this object, because a spawned worker may be sent the whole Trainer.
        self._is_prefetched = partial(_is_prefetched, trainer)
        self._lengths_compared = False

    def begin_pass(self, loaders: list[Any]) -> list[Any]:
        self._fetched = 0
        self._next_review = _FIRST_REVIEW
        self._pending_poll: Callable[[], None] | None = None
        return [auditor.start_epoch(prefetched=self._is_prefetched) for auditor in self._auditors]

    def fetch(self, fetch: Callable[[], object]) -> object:
        batch = self._fetch_in_step(fetch) if self._polls else fetch()
        self._fetched += 1
        is_last = self._fetched == training_length(self._trainer)  # its padding is judged with the whole
        used = self._fetched - 1 if self._is_prefetched() else self._fetched
        if self._may_review and not is_last and used == self._next_review:
            self._next_review *= 4
            self._review()
        return batch

    def _compare_lengths(self) -> None:
        self._lengths_compared = True
        trainer = self._trainer
        length = training_length(trainer)
        lengths = self._team.gather(math.inf if length is None else length)
        steps_left = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        # A rank that takes its last batch validates, so then even that step would hang.
        batches_needed = steps_left * trainer.accumulate_grad_batches
        if trainer.enable_validation:
            batches_needed += 1
        if batches_needed > min(lengths):
            self._fail({"steps": passes.check_lengths("train", lengths)})

    def _fetch_in_step(self, fetch: Callable[[], object]) -> object:
        """Fetch, and make sure that all ranks have a batch or none has."""
        if not self._lengths_compared:
            self._compare_lengths()
        if self._pending_poll is not None:
            self._pending_poll()
        try:
            batch = fetch()
            has_batch = True
        except StopIteration:
            # In the form that a CombinedLoader yields: the batch, its index and its loader's index.
            batch = None, self._fetched, 0
            has_batch = False
        wait = self._team.start_vote(_HAS_BATCH if has_batch else _HAS_RUN_OUT)
        finish = partial(self._finish_poll, wait, has_batch, self._fetched)
        if self._is_prefetched() and (has_batch or wait() != _HAS_RUN_OUT):
            # A prefetched batch is used only after the next fetch, so the vote can travel while this step runs. A rank
            # that has run out takes that step too, as if it had more, and all raise at the next fetch.
            self._pending_poll = finish
            return batch
        finish()
        if not has_batch:
            raise StopIteration
        return batch

    def _finish_poll(self, wait: Callable[[], int], has_batch: bool, step: int) -> None:
        self._pending_poll = None
        if wait() == _HAS_BATCH | _HAS_RUN_OUT:
            ended = self._team.gather(has_batch).index(False)
            self._fail({"steps": passes.uneven_steps("train", f"it ran out after {step} steps on rank {ended}")})


def _has_equal_steps(auditor: LoaderAuditor) -> bool:
    """Whether the loader can be trusted to give every rank the same number of batches."""
    length = auditor.setups[0].sampling.length
    return all(setup.sampling.steady and setup.sampling.length == length for setup in auditor.setups)


def _is_prefetched(trainer: Trainer) -> bool:
    return training_length(trainer) is None
