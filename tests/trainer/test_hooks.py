"""A run wraps each of Lightning's methods once, and leaves the Trainer as it found it."""

import copy
import pickle
from operator import attrgetter
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_distpart import PartitionAudit, PartitionedDataModule, PartitionedDDPStrategy, SkipBadSteps
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import LOADERS_READY, METHODS
from lightning_distpart.trainer.hooks.wrapper import Wrapper
from tests.ranks import run_python, run_ranks
from tests.toys import Recorder, make_trainer

PATHS = [*LOADERS_READY, *(path for paths in METHODS.values() for path in paths)]


def wrappers_of(trainer):
    return {path: method for path in PATHS if isinstance(method := attrgetter(path)(trainer), Wrapper)}


class Looks(Recorder):
    """Calls ``look(trainer)`` in each training step."""

    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def training_step(self, batch, batch_idx):
        self.seen.append(self.look(self.trainer))
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("fails", [False, True])
def test_all_features_together_wrap_each_method_once_and_undo_that(fails):
    def look(trainer):
        wrappers = wrappers_of(trainer)
        if fails:
            raise ZeroDivisionError
        return set(wrappers), [path for path, wrapper in wrappers.items() if isinstance(wrapper._original, Wrapper)]

    def job(rank):
        callbacks = [PartitionAudit(), SkipBadSteps()]
        trainer = make_trainer(strategy=PartitionedDDPStrategy(virtual_devices=4), callbacks=list(callbacks))
        model, data = Looks(look), PartitionedDataModule(range(8), range(8, 12), batch_size=2)
        if fails:
            with pytest.raises(ZeroDivisionError):
                trainer.fit(model, data)
        else:
            trainer.fit(model, data)
            assert model.seen == [(set(PATHS) - set(METHODS["around_zero_grad"]), [])] * 2
        assert not wrappers_of(trainer) and trainer.callbacks[1:] == callbacks
        assert type(trainer.fit_loop._combined_loader) is CombinedLoader and "setup" not in vars(data)
        return "checked"

    assert run_ranks(2, job) == ["checked"] * 2


def test_a_project_that_uses_nothing_of_ours_takes_its_steps_untouched():
    model = Looks(
        lambda trainer: (set(wrappers_of(trainer)), type(trainer.fit_loop._combined_loader), trainer.callbacks)
    )
    make_trainer().fit(model, DataLoader(range(2), 2))
    assert model.seen == [(set(LOADERS_READY), CombinedLoader, [])]


def test_features_are_called_in_their_order_whenever_they_join():
    calls = []

    class Notes(Feature):
        def __init__(self, run, order):
            self.order = order
            super().__init__(run)

        def on_train_start(self, *_):
            calls.append(("hook", self.order))

        def around_training_step(self, step, *args):
            calls.append(("wrapper", self.order))
            return step(*args)

    class Adds(L.Callback):
        def setup(self, trainer, *_, **__):
            for order in (2, 3, 1):
                Notes(Run.of(trainer), order)

    make_trainer(callbacks=[Adds()]).fit(Recorder(), DataLoader(range(1)))
    assert calls == [(kind, order) for kind in ("hook", "wrapper") for order in (1, 2, 3)]


def test_each_method_of_a_feature_is_one_that_a_run_calls():
    def kinds_under(kind):
        return [one for child in kind.__subclasses__() for one in (child, *kinds_under(child))]

    known = {*METHODS, *dir(L.Callback), "on_loaders_ready", "on_failure", "on_signal", "on_sync", "on_tokens"}
    known |= {"on_step_start", "on_turn_end", "on_idle_turn"}
    used = {name for kind in kinds_under(Feature) for name in dir(kind) if name.startswith(("on_", "around_"))}
    assert set(METHODS) <= used <= known


def test_a_trainer_can_be_pickled_and_copied_in_the_middle_of_a_run():
    class Copies(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.callbacks, callbacks = [one for one in trainer.callbacks if one is not self], trainer.callbacks
            copies.extend([pickle.loads(pickle.dumps(trainer.strategy.reduce)), copy.deepcopy(trainer.strategy.reduce)])
            trainer.callbacks = callbacks

    copies = []
    callbacks = [PartitionAudit(), SkipBadSteps(), Copies()]
    make_trainer(callbacks=callbacks).fit(Recorder(), PartitionedDataModule(range(4), batch_size=2))
    assert [(type(reduce).__name__, reduce(torch.tensor(3))) for reduce in copies] == [("method", 3)] * 4


IMPORTED_IN_A_STEP = """
import lightning as L, torch
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, tokens):
        from lightning_distpart import token_weight
        return (self.weight * tokens).mean() * token_weight(len(tokens))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

model = Model()
trainer = L.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, barebones=True)
trainer.fit(model, DataLoader([torch.tensor([1.0, 1.0, 1.0]), torch.tensor([5.0])], batch_size=None))
print("weight", round(model.weight.item(), 4), trainer.callbacks)
"""


@pytest.mark.slow
def test_token_weight_covers_a_window_if_the_package_is_first_imported_in_a_step():
    Path("train.py").write_text(IMPORTED_IN_A_STEP)
    code, output = run_python("train.py")
    assert code == 0 and "weight -2.0 []" in output, output  # the mean of the four tokens


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.slow
def test_rank_zero_messages_stay_with_the_logger_of_the_users_namespace(namespace):
    program = f"""
import logging, {namespace} as pl, lightning_distpart
pl.utilities.rank_zero_info("heard")
logging.getLogger("{namespace}").setLevel(logging.ERROR)
pl.utilities.rank_zero_info("silenced")
"""
    code, output = run_python("-c", program)
    assert code == 0 and "heard" in output and "silenced" not in output, output
