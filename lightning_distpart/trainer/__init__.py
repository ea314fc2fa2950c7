"""Everything that knows Lightning."""

import sys

_imported_by_the_user = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]

from lightning_distpart.loading import running  # noqa: E402
from lightning_distpart.trainer import internals, token_window  # noqa: E402

running.trainer_is_reading = lambda: internals.who_reads() == "fetcher"
running.token_window = token_window.window_of_running_step

if len(_imported_by_the_user) < 2:
    internals.speak_as(sys.modules[(_imported_by_the_user or ["lightning.pytorch"])[0]])
