"""What the audit does at each step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_distpart.audit import pass_checks
from lightning_distpart.audit.report import PASSED, LoaderReport, Verdict, not_checked
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.auditing.watch import Options, Watch

Conclude = Callable[[LoaderReport, bool], None]
"""Takes a report, and whether its pass is over. It raises what has failed."""
_FIRST_REVIEW = 4


class EvaluationRelay:
    """Evaluation loaders. Ranks may take different numbers of steps there, so no step holds a collective."""

    def __init__(self, watches: list[Watch]) -> None:
        self._watches = watches

    def stand_ins(self) -> list[Any]:
        return [watch.stand_in(prefetched=_never) for watch in self._watches]

    def step(self, fetch: Callable[[], Any]) -> Any:
        return fetch()


class TrainingRelay:
    """Training loaders. Makes sure that all ranks take each step, and reviews the first steps."""

    def __init__(self, trainer: Trainer, watches: list[Watch], options: Options, conclude: Conclude) -> None:
        self.watches, self._trainer, self._conclude = watches, trainer, conclude
        self._checks_steps = "steps" not in options.skip and trainer.world_size > 1
        samplings = [[opening.sampling for opening in watch.openings] for watch in watches]
        self._known_equal = all(
            all(sampling.steady and sampling.length == ranks[0].length for sampling in ranks) for ranks in samplings
        )
        self._team = Team(trainer.world_size)
        self._lengths_compared = False
        self._vote: tuple[Callable[[], Any], bool, int] | None = None
        self._fetched, self._next_review = 0, _FIRST_REVIEW

    @property
    def steps_verdict(self) -> Verdict:
        return PASSED if self._checks_steps else not_checked("one device")

    def stand_ins(self) -> list[Any]:
        self._fetched, self._next_review, self._vote = 0, _FIRST_REVIEW, None
        return [watch.stand_in(prefetched=self._is_prefetched) for watch in self.watches]

    def step(self, fetch: Callable[[], Any]) -> Any:
        asks = self._checks_steps and not self._known_equal
        if asks and not self._lengths_compared:
            self._compare_lengths()
        batch = self._fetch_in_step(fetch) if asks else fetch()
        self._fetched += 1
        in_step = asks or self._known_equal or self._trainer.world_size == 1
        is_last = self._fetched == internals.training_length(self._trainer)  # its padding is judged with the whole
        if in_step and not is_last and self._fetched == self._next_review + self._is_prefetched():
            self._next_review *= 4
            for watch in self.watches:
                if entry := watch.review(final=False):
                    self._conclude(entry, False)
        return batch

    def _is_prefetched(self) -> bool:
        return internals.training_length(self._trainer) is None

    def _compare_lengths(self) -> None:
        trainer, self._lengths_compared = self._trainer, True
        length = internals.training_length(trainer)
        lengths = self._team.gather(math.inf if length is None else length)
        steps_left = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        # A rank that takes its last batch validates, so then even that step would hang.
        if steps_left * trainer.accumulate_grad_batches + trainer.enable_validation > min(lengths):
            self._fail(pass_checks.check_lengths("train", lengths))

    def _fetch_in_step(self, fetch: Callable[[], Any]) -> Any:
        """Fetch, and make sure that all ranks have a batch or none has."""
        self._settle()
        try:
            batch, has_batch = fetch(), True
        except StopIteration:
            batch, has_batch = (None, self._fetched, 0), False
        count = self._team.start_combining(np.array([has_batch], dtype=np.int32), dist.ReduceOp.SUM)
        self._vote = count, has_batch, self._fetched
        if not self._is_prefetched() or (not has_batch and not count()[0]):
            self._settle()
            if not has_batch:
                raise StopIteration
        # A prefetched batch is used only after the next fetch, so the count can travel while this step runs. A rank
        # that has run out takes that step too, as if it had more, and all raise at the next fetch.
        return batch

    def _settle(self) -> None:
        if self._vote is not None:
            (count, has_batch, step), self._vote = self._vote, None
            if 0 < count()[0] < self._trainer.world_size:
                self._fail(pass_checks.ran_out(step, self._team.gather(has_batch)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_vote": None}

    def _fail(self, verdict: Verdict) -> None:
        trainer = self._trainer
        self._conclude(LoaderReport("train", trainer.current_epoch, trainer.global_step, {"steps": verdict}), False)


def _never() -> bool:
    return False
