"""Everything that knows Lightning. `hooks` wraps it, `internals` reads its private names, and the rest are features."""

import sys

_imported_by_the_user = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]

from lightning_distpart.trainer.internals.state import speak_as  # noqa: E402

if len(_imported_by_the_user) < 2:
    speak_as(sys.modules[(_imported_by_the_user or ["lightning.pytorch"])[0]])
