"""All that is used of Lightning's private state, which is why Lightning is held to 2.6."""

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy


def trains_in_place(strategy: Strategy) -> bool:
    """Whether it trains the whole model in this process, and not a shard or a forked copy."""
    is_ddp = isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"
    return is_ddp or isinstance(strategy, SingleDeviceStrategy)


def skip_to(trainer: pl.Trainer, step: int, steps_per_epoch: int) -> None:
    """Set Lightning's counters of steps, batches and epochs to those of an unbroken run."""
    epoch, within = divmod(step, steps_per_epoch)
    epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    epochs.increment_by(epoch)
    loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    loop.batch_progress.total.increment_by(step * trainer.accumulate_grad_batches)
    loop.batch_progress.current.increment_by(within * trainer.accumulate_grad_batches)
    loop._batches_that_stepped = step
    if within:
        # This is the state that Lightning saves in on_train_batch_end. From it, Lightning goes on
        # within the epoch, and does not repeat a validation that fell on that batch.
        epochs.increment_ready()
        epochs.increment_started()
        loop.batch_progress.total.completed -= 1
        loop.batch_progress.current.completed -= 1
        loop._batches_that_stepped -= 1
        trainer.fit_loop.restarting = True
