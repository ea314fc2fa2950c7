"""Imported before the manual's script. Its steps go into a file, and they are slow until the test lets them go."""

import os
import time
from functools import partialmethod
from pathlib import Path

import lightning as L


class Pace(L.Callback):
    def on_train_start(self, trainer, _):
        Path(f"restarts-{trainer.global_rank}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
        self.dies = Path("die").exists()

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with open("steps", "a") as steps:
                print(trainer.world_size, trainer.global_step, file=steps)
        if trainer.global_step == 14 and self.dies:
            if trainer.global_rank:
                Path("die").unlink()
                os._exit(1)
            time.sleep(8)  # so that its agent stops it, and does not count that as a restart
        if trainer.global_step > 12 and not Path("hurry").exists():
            time.sleep(0.5)


L.LightningModule.configure_callbacks = lambda _: Pace()
L.Trainer.__init__ = partialmethod(L.Trainer.__init__, enable_progress_bar=False)
