"""Which of Lightning's methods a run may wrap, and in what order its features are called."""

from enum import IntEnum


class Order(IntEnum):
    """An earlier feature hears of an event first, and its wrapper is further from Lightning's method."""

    SIGNALS = 0
    WATCH = 1
    TURNS = 2
    SKIPPING = 3
    METRICS = 4
    AUDIT = 5
    UPGRADING = 6
    EPOCHS = 7
    SUPERVISOR = 8
    TOKENS = 9
    VIRTUAL = 10
    RESUME = 11
    EVALUATION = 12
    XLA = 13


_TRAINING = "fit_loop.epoch_loop"
_EVALUATION = (f"{_TRAINING}.val_loop", "validate_loop", "test_loop")

METHODS = {
    # Starts the process group.
    "around_launch": ["strategy.setup_environment"],
    # All of a run that follows its set-up.
    "around_loops": ["_run_stage"],
    # Is given each loader as the user made it, and injects Lightning's sampler.
    "around_prepare_loader": ["_data_connector._prepare_dataloader"],
    # Is given each loader after that.
    "around_process_loader": ["strategy.process_dataloader"],
    # The training loop. It runs once everything has been restored, and before it asks whether it is done.
    "around_fit": ["fit_loop.run"],
    # Resets the batch counters. It follows every hook at an epoch's start.
    "around_epoch_reset": [f"{_TRAINING}.reset"],
    # Follows that reset, and may begin a pass over the loader.
    "around_epoch_start": [f"{_TRAINING}.on_run_start"],
    # The fetch of one training batch and all its hooks. Validation comes after it.
    "around_training_batch": [f"{_TRAINING}.advance"],
    # The first thing that is done to a batch.
    "around_convert_input": ["precision_plugin.convert_input"],
    # Is shown each batch before its hooks. Lightning calls none of those for a batch of None.
    "around_batch_start": ["_logger_connector.on_batch_start"],
    # A batch's forward, backward and optimiser step. It returns the outputs that the batch's last hooks get.
    "around_optimization": [f"{_TRAINING}.automatic_optimization.run"],
    "around_training_step": ["strategy.training_step"],
    "around_zero_grad": [f"{_TRAINING}.automatic_optimization._optimizer_zero_grad"],
    # The backward pass alone. It takes the loss, which a gradient scaler has scaled.
    "around_backward": ["precision_plugin.backward"],
    # Calls the hooks that follow it.
    "around_after_backward": ["precision_plugin.post_backward"],
    "around_schedulers": [f"{_TRAINING}._update_learning_rates"],
    # Returns the logged value that a ReduceLROnPlateau goes by.
    "around_monitored_value": [f"{_TRAINING}._get_monitor_value"],
    # Follows a batch's last hooks.
    "around_batch_end": ["_logger_connector.on_batch_end"],
    # Follows each training batch. It validates if that is due, and steps the schedulers that wait for a metric.
    "around_due_validation": [f"{_TRAINING}.on_advance_end"],
    # An epoch's last hooks, and what follows them.
    "around_epoch_end": ["fit_loop.on_advance_end"],
    # Runs the hooks for one batch. It takes the batch, its index and its loader's index.
    "around_evaluation_step": [f"{loop}._evaluation_step" for loop in _EVALUATION],
    # Takes each call of self.log in training, after the name of its hook.
    "around_training_log": [f"{_TRAINING}._results.log"],
    # Takes each value of self.log, after its key.
    "around_log": [f"{loop}._results.update_metrics" for loop in (_TRAINING, *_EVALUATION)],
    # Follows a loader's last step, before the values that its steps have logged for the pass are synced.
    "around_steps_end": ["_logger_connector.epoch_end_reached"],
    # Syncs a pass's logged values after its last hook. Every rank comes to it.
    "around_pass_end": ["_logger_connector.on_epoch_end"],
    "around_reduce": ["strategy.reduce"],
    "around_all_gather": ["strategy.all_gather"],
    "around_broadcast": ["strategy.broadcast"],
    "around_barrier": ["strategy.barrier"],
    "around_save_checkpoint": ["save_checkpoint"],
}
"""A feature's method of this name wraps the Trainer's methods at these paths. It gets the inner call as its first
argument, followed by that call's own."""

LOADERS_READY = [
    "fit_loop._load_combined_loader_states",
    *(f"{loop}.setup_data" for loop in (*_EVALUATION, "predict_loop")),
]
"""When one of these returns, its loop's loaders are ready and have not been iterated. The run wraps them itself."""
