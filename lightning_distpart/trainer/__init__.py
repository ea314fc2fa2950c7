"""Everything that knows Lightning."""

import sys

_imported_by_the_user = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]

from lightning_distpart.trainer import internals  # noqa: E402

if len(_imported_by_the_user) < 2:
    internals.speak_as(sys.modules[(_imported_by_the_user or ["lightning.pytorch"])[0]])
