"""Counting the tokens of packed rows that a run has trained on, for the logger and the checkpoint."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.errors import log
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.resume.tracker import TrackedFeature

_ENOUGH_ROWS = 100
_NOTICEABLE = 0.02


class TokenCount(TrackedFeature):
    """The ranks add their counts up at each optimiser step, so that one rank can save them at any time."""

    _has_spoken = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        saved = self._tracker.loaded.get("tokens", {})
        self._counts = {unit: Counter(saved.get(unit)) for unit in ("tokens", "rows")}
        """By task. The name is empty outside a mixture."""
        self._in_step: list[tuple[str, int]] = []
        self._tracker.extras["tokens"] = lambda: {unit: dict(counts) for unit, counts in self._counts.items()}

    def around_convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self.trainer.training:
            self._in_step += _rows_in(batch, "")
        return convert(batch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._tracker.is_at_position():
            return
        tokens, rows = self._counts.values()
        for of_rank in self.team.gather(self._in_step):
            for task, count in of_rank:
                tokens[task] += count
                rows[task] += 1
        self._in_step = []
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if tokens and every and trainer.global_step % every == 0:
            metrics = {"tokens": tokens.total(), **{f"tokens/{task}": tokens[task] for task in sorted(tokens) if task}}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step - 1)  # type: ignore[arg-type]
        if trainer.is_global_zero and not self._has_spoken and rows.total() >= _ENOUGH_ROWS:
            self._compare_shares(tokens, rows)

    def _compare_shares(self, tokens: Counter[str], rows: Counter[str]) -> None:
        for task in sorted(rows):
            of_tokens = tokens[task] / tokens.total()
            of_rows = rows[task] / rows.total()
            if abs(of_tokens - of_rows) > _NOTICEABLE:
                self._has_spoken = True
                log.warning(
                    f"The task {task!r} has had {of_rows:.0%} of the packed rows, but {of_tokens:.0%} of their tokens. "
                    "For shares of tokens, give all tasks one max_length and method='concatenate'."
                )
                return


def _rows_in(batch: Any, task: Any) -> Iterator[tuple[str, int]]:
    """Yield each packed row's task and tokens. ``task`` is that of the batch, or a list with each row's."""
    if not isinstance(batch, Mapping):
        return
    if "seq_idx" in batch:
        counts = (batch["seq_idx"] >= 0).sum(-1).reshape(-1).tolist()
        yield from zip(map(str, task) if isinstance(task, list) else [str(task)] * len(counts), counts, strict=False)
    elif "task" in batch and "batch" in batch:
        yield from _rows_in(batch["batch"], batch["task"])
    else:  # of several sources
        for name, part in batch.items():
            yield from _rows_in(part, task or name)
