"""The one object for each run of a Trainer, which wraps Lightning's methods and calls the features.

Importing this module wraps ``Trainer._run``, so that every run has one. `token_weight` and `sample_ids` need that,
since they work in a Trainer that has been given none of our classes. Such a run has no features, and a loop with only
plain DataLoaders then takes its steps untouched.
"""

import gc
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial, wraps
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.hooks.reads import Fetched, Reads
from lightning_distpart.trainer.hooks.table import LOADERS_READY, METHODS, Order
from lightning_distpart.trainer.hooks.wrapper import Around, Wrapper
from lightning_distpart.trainer.internals.loaders import active_loop, combined_loader_of, loader_prefix
from lightning_distpart.trainer.internals.logged import rebind_logged_values
from lightning_distpart.trainer.internals.names import require_names
from lightning_distpart.trainer.internals.state import add_callback, is_running, remove_callback
from lightning_distpart.trainer.namespaces import InternalCallback, in_each

_ATTRIBUTE = "_lightning_distpart_run"
_running: ContextVar[Trainer | None] = ContextVar("running", default=None)
Kind = TypeVar("Kind", bound="Feature")


class Feature:
    """A part of the package that takes part in a run. It defines the methods for which it wants to be called.

    - Those in `METHODS` wrap Lightning's.
    - ``setup``, and the hooks of a ``Callback`` that begin with ``on_``, get what a callback's would. They come before
      those of the user's callbacks, so that the position is up to date when one saves a checkpoint.
    - ``on_loaders_ready`` gets a loop's `Reads`, and comes to the features from the last to the first. It may come
      again with the same loaders.
    - ``on_failure`` gets the error that ends the run.
    - ``on_signal`` comes to all ranks together, before Lightning handles a signal.
    - ``on_sync`` precedes a collective that `token_weight` or a watched metric makes.
    - ``on_tokens`` gets this rank's count, when a ``training_step`` calls `token_weight`.
    - ``on_step_start``, ``on_turn_end`` and ``on_idle_turn`` come with virtual devices. See `virtual.turns`.
    """

    order: Order

    def __init__(self, run: "Run") -> None:
        self.join(run)

    def join(self, run: "Run") -> None:
        self.run = run
        self.trainer = run.trainer
        run.add(self)

    @property
    def model(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def team(self) -> Team:
        return Team(self.trainer.world_size)

    @property
    def stage(self) -> str:
        """Whose loaders are being set up or read: "train", "val", "test" or "predict"."""
        return loader_prefix(self.trainer)

    def refuse_for_all(self, error: Exception) -> NoReturn:
        """Raise what the other ranks may not have seen, and end their waits for this one."""
        self.run.tell("on_failure", error)  # first, so that the others find the cause when their waits end
        self.team.hang_up()
        raise error


class Run(InternalCallback):
    """One call of ``fit``, ``validate``, ``test`` or ``predict``. It leaves the Trainer as it found it."""

    with_our_loaders: ClassVar[list[type[Feature]]] = []
    """The features that every run gets once it has a `PartitionedLoader`. Their modules add them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.cleanup = ExitStack()
        """What is done when the run ends, in reverse order."""
        self.turn: int | None = None
        """Which of the rank's virtual devices has its batch in hand, counting from its own. None means all."""
        self._features: list[Feature] = []
        self._methods: dict[str, list[Around]] = defaultdict(list)
        """The features' methods by name, in their order."""
        self._wrappers: dict[str, Wrapper] = {}
        """By the path of Lightning's method."""
        self._reads: dict[object, Reads] = {}
        """By loop."""
        self.set_attribute(trainer, _ATTRIBUTE, self)
        with suppress(AttributeError):  # a Lightning that lacks one is refused only when a feature needs it
            for path in LOADERS_READY:
                loop, name = self._owner_of(path)
                self.wrap(loop, name, partial(self._around_loaders, loop))

    @staticmethod
    def of(trainer: Trainer) -> "Run":
        """Return the run of a Trainer that is running."""
        run = vars(trainer).get(_ATTRIBUTE)
        return run if isinstance(run, Run) else Run(trainer)

    @staticmethod
    def current() -> "Run | None":
        """Return the run that this thread is in."""
        trainer = _running.get()
        return Run.of(trainer) if trainer and is_running(trainer) else None

    def add(self, feature: Feature) -> None:
        if not self._features:
            require_names(self.trainer, sum(METHODS.values(), LOADERS_READY))
            add_callback(self.trainer, self)
            self.cleanup.callback(remove_callback, self.trainer, self)
        self._features.append(feature)
        reduce = self.trainer.strategy.reduce
        for name in dir(type(feature)):
            if name.startswith(("around_", "on_", "setup")):
                self._register(name, getattr(feature, name))
        rebind_logged_values(self.trainer, reduce)

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((feature for feature in self._features if isinstance(feature, kind)), None)

    def require(self, kind: type[Kind]) -> Kind:
        """Return the feature of this class, which is made if the run has none."""
        return self.find(kind) or kind(self)

    def tell(self, event: str, *args: Any, **kwargs: Any) -> None:
        for listener in self._methods[event]:
            listener(*args, **kwargs)

    def wrap(self, owner: object, name: str, *arounds: Around) -> Wrapper:
        """Wrap a method until the run ends. Features call it for the user's objects, which no table can list."""
        wrapper = Wrapper(owner, name, *arounds)
        self.cleanup.callback(wrapper.remove)
        return wrapper

    def watch_metrics(self) -> None:
        """Tell ``on_sync`` whenever one of the model's metrics syncs, as it does in ``compute``."""
        for module in self.trainer.lightning_module.modules():
            if isinstance(module, Metric) and "sync" not in vars(module):
                self.wrap(module, "sync", self._around_metric_sync)

    def _around_metric_sync(self, sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.get("should_sync", True) and kwargs.get("process_group") is None:
            self.tell("on_sync")
        sync(*args, **kwargs)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Give an object an attribute until the run ends."""
        setattr(owner, name, value)
        self.cleanup.callback(delattr, owner, name)

    def in_hand(self) -> tuple[Any, Fetched] | None:
        """Return the batch that the Trainer's hooks are being given, after the ``CombinedLoader`` that it is from."""
        reads = self._reads.get(active_loop(self.trainer))
        return (reads.combined, fetched) if reads and (fetched := reads.in_hand()) else None

    def close(self, *_: Any, **__: Any) -> None:
        reduce = self.trainer.strategy.reduce
        while self._reads:
            self._reads.popitem()[1].remove()
        self.cleanup.close()
        if self._features:
            rebind_logged_values(self.trainer, reduce)
        self._features = []
        self._methods.clear()

    teardown = close

    def on_exception(self, trainer: Trainer, _: object, exception: BaseException) -> None:
        self.tell("on_failure", exception)
        self.close()

    def _register(self, name: str, method: Around) -> None:
        methods = self._methods[name] = sorted([*self._methods[name], method], key=attrgetter("__self__.order"))
        if not name.startswith("around_"):
            setattr(self, name, partial(self.tell, name))
            return
        for path in METHODS[name]:
            if path not in self._wrappers:
                self._wrappers[path] = self.wrap(*self._owner_of(path))
            self._wrappers[path].send_through(methods)

    def _owner_of(self, path: str) -> tuple[Any, str]:
        owner, _, name = f"trainer.{path}".rpartition(".")
        return attrgetter(owner)(self), name

    def _around_loaders(self, loop: Any, set_up: Callable[[], None]) -> None:
        set_up()
        combined = combined_loader_of(loop)
        if combined is None or not (self._features or any(type(one) is not DataLoader for one in combined.flattened)):
            return
        if any(isinstance(one, PartitionedLoader) for one in combined.flattened):
            for kind in self.with_our_loaders:
                self.require(kind)
        reads = self._reads.get(loop)
        if not reads or reads.loaders is not combined.flattened:
            if reads:
                reads.remove()
            reads = self._reads[loop] = Reads(loop, combined)
        for listener in reversed(self._methods["on_loaders_ready"]):
            listener(reads)


def _with_a_run(run_trainer: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_trainer)
    def _run(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        run = Run.of(trainer)
        token = _running.set(trainer)
        try:
            return run_trainer(trainer, *args, **kwargs)
        except BaseException as error:  # in a spawned rank, no on_exception hook sees it
            run.tell("on_failure", error)
            raise
        finally:
            _running.reset(token)
            run.close()

    return _run


_TRAINERS = in_each("Trainer")
for _kind in _TRAINERS:
    _kind._run = _with_a_run(_kind._run)
# A project may first import this package inside a hook, when its run has begun.
for _object in gc.get_objects():
    if issubclass(type(_object), _TRAINERS) and is_running(_object):
        _running.set(Run.of(_object).trainer)
