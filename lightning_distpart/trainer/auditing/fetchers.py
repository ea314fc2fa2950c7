"""What the audit does at each step."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_distpart.audit import pass_checks
from lightning_distpart.audit.auditor import AuditOptions, LoaderAuditor
from lightning_distpart.audit.recording import CountedLoader
from lightning_distpart.audit.results import PASSED, LoaderReport, Verdict, not_applicable
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.auditing.logged import LoggedNames

Conclude = Callable[[LoaderReport, bool], None]
"""Takes a report, and whether its pass is over. It raises what has failed."""
_FIRST_REVIEW = 4
_HAS_BATCH, _HAS_RUN_OUT = 1, 2


class _BatchPoll(NamedTuple):
    """A vote on whether the ranks have a batch for a step. It may still be under way."""

    wait: Callable[[], int]
    has_batch: bool
    """Whether this rank has one."""
    step: int


class EvaluationFetcher:
    """Fetches evaluation batches. Ranks may take different numbers of steps there, so no step holds a collective."""

    def __init__(self, auditors: list[LoaderAuditor]) -> None:
        self._auditors = auditors

    def stand_ins(self) -> list[CountedLoader]:
        return [auditor.start_epoch(prefetched=_never) for auditor in self._auditors]

    def step(self, fetch: Callable[[], object]) -> object:
        return fetch()


class TrainingFetcher:
    """Fetches training batches. Makes sure that all ranks take each step, and reviews the first steps."""

    def __init__(
        self,
        trainer: Trainer,
        auditors: list[LoaderAuditor],
        options: AuditOptions,
        conclude: Conclude,
        *,
        names: LoggedNames | None,
        beneath: internals.Relay | None,
    ) -> None:
        """``beneath`` is the Strategy's relay that this one takes the place of, and that it reads through."""
        self._names, self._beneath = names, beneath
        self.auditors, self._trainer, self._conclude = auditors, trainer, conclude
        self._checks_steps = "steps" not in options.skip and trainer.world_size > 1
        self._settings = auditors[0].setup.settings
        self._known_equal = all(map(_has_equal_steps, auditors))
        self._team = Team(trainer.world_size)
        self._lengths_compared = False
        self._poll: _BatchPoll | None = None
        self._fetched, self._next_review = 0, _FIRST_REVIEW

    @property
    def steps_verdict(self) -> Verdict:
        return PASSED if self._checks_steps else not_applicable("one device")

    def stand_ins(self) -> list[CountedLoader]:
        self._fetched, self._next_review, self._poll = 0, _FIRST_REVIEW, None
        if self._beneath is not None:
            self._beneath.stand_ins()  # so that it knows that a pass begins
        return [auditor.start_epoch(prefetched=self._is_prefetched) for auditor in self.auditors]

    def step(self, fetch: Callable[[], object]) -> object:
        if self._beneath is not None:
            fetch = partial(self._beneath.step, fetch)
        polls = self._checks_steps and not self._known_equal
        if polls and not self._lengths_compared:
            self._team.renew_votes()
            self._compare_lengths()
        batch = self._fetch_in_step(fetch) if polls else fetch()
        self._fetched += 1
        in_step = polls or self._known_equal or self._trainer.world_size == 1
        is_last = self._fetched == internals.training_length(self._trainer)  # its padding is judged with the whole
        used = self._fetched - 1 if self._is_prefetched() else self._fetched
        # A review holds collectives, so it is safe only where all ranks are sure to come to this step.
        if in_step and not is_last and used == self._next_review:
            self._next_review *= 4
            self._review()
        return batch

    def _review(self) -> None:
        trainer = self._trainer
        for auditor in self.auditors:
            if entry := auditor.review(final=False, epoch=trainer.current_epoch, global_step=trainer.global_step):
                self._conclude(entry, False)
        if self._names is not None:
            self._names.compare()

    def _is_prefetched(self) -> bool:
        return internals.training_length(self._trainer) is None

    def _compare_lengths(self) -> None:
        trainer, self._lengths_compared = self._trainer, True
        length = internals.training_length(trainer)
        lengths = self._team.gather(math.inf if length is None else length)
        steps_left = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        # A rank that takes its last batch validates, so then even that step would hang.
        batches_needed = steps_left * trainer.accumulate_grad_batches
        if trainer.enable_validation:
            batches_needed += 1
        if batches_needed > min(lengths):
            self._fail(pass_checks.check_lengths("train", lengths, self._settings))

    def _fetch_in_step(self, fetch: Callable[[], object]) -> object:
        """Fetch, and make sure that all ranks have a batch or none has."""
        self._finish_poll()
        try:
            batch, has_batch = fetch(), True
        except StopIteration:
            # In the form that a CombinedLoader yields: the batch, its index and its loader's index.
            batch, has_batch = (None, self._fetched, 0), False
        wait = self._team.start_vote(_HAS_BATCH if has_batch else _HAS_RUN_OUT)
        poll = self._poll = _BatchPoll(wait, has_batch, self._fetched)
        all_ran_out = not has_batch and self._is_prefetched() and poll.wait() == _HAS_RUN_OUT
        if not self._is_prefetched() or all_ran_out:
            self._finish_poll()
            if not has_batch:
                raise StopIteration
        # A prefetched batch is used only after the next fetch, so the vote can travel while this step runs. A rank
        # that has run out takes that step too, as if it had more, and all raise at the next fetch.
        return batch

    def _finish_poll(self) -> None:
        poll, self._poll = self._poll, None
        if poll is not None and poll.wait() == _HAS_BATCH | _HAS_RUN_OUT:
            self._fail(pass_checks.ran_out(poll.step, self._team.gather(poll.has_batch), self._settings))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_poll": None}

    def _fail(self, verdict: Verdict) -> None:
        trainer = self._trainer
        self._conclude(LoaderReport("train", trainer.current_epoch, trainer.global_step, {"steps": verdict}), False)


def _has_equal_steps(auditor: LoaderAuditor) -> bool:
    """Whether the loader can be trusted to give every rank the same number of batches."""
    length = auditor.setups[0].sampling.length
    return all(setup.sampling.steady and setup.sampling.length == length for setup in auditor.setups)


def _never() -> bool:
    return False
