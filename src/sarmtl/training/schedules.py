"""Learning-rate schedules, built from `torch.optim.lr_scheduler` or any `_target_`."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, ReduceLROnPlateau

from sarmtl import components
from sarmtl.errors import UserError
from sarmtl.settings import Optimisation

WARM_UP_FRACTION = 0.15
# Names under which torch's schedulers accept the total number of steps or epochs.
_LENGTH_PARAMETERS = {"total_steps", "total_iters", "T_max"}


def create_one_cycle_scheduler(optimizer: Optimizer, total_steps: int) -> LambdaLR:
    """Create a scheduler with linear warm-up to each group's rate, then linear decay to 0."""

    def compute_factor(step: int) -> float:
        warm_up = (step + 1) / (WARM_UP_FRACTION * total_steps)
        decay = (total_steps - step) / ((1 - WARM_UP_FRACTION) * total_steps)
        return min(warm_up, decay, 1)

    return LambdaLR(optimizer, compute_factor)


class LearningRateSchedule:
    """Step a learning-rate scheduler to match the progress of a run.

    A resumed run replays the scheduler from its start, so checkpoints hold no scheduler state.
    """

    def __init__(
        self, optimizer: Optimizer, settings: Optimisation, step_count: int, epoch_count: int
    ) -> None:
        """Create the scheduler.

        Args:
            optimizer: Optimiser to control. Each parameter group's `lr` is its initial rate.
            settings: Settings that name the schedule and its interval.
            step_count: Number of optimiser steps in the whole run.
            epoch_count: Number of epochs in the whole run.

        Raises:
            UserError: If `settings.schedule` cannot create a scheduler.
        """
        built_in_factories: dict[str, Callable[..., Any]] = {
            "one_cycle": create_one_cycle_scheduler,
            # `step` is the schedule of the multi-task paper, and `plateau` that of TAI-SARNET.
            "step": partial(MultiStepLR, milestones=[5], gamma=0.1),
            "plateau": partial(
                ReduceLROnPlateau,
                factor=0.5,
                patience=19,
                threshold=settings.plateau_threshold,
                threshold_mode="abs",
                eps=0,
            ),
        }
        factory = components.create_factory(
            "recipe.schedule", settings.schedule, built_in_factories
        )
        # The setting may already be a Python callable. `partial` gives it a `keywords` attribute.
        factory = factory or partial(settings.schedule)
        self._is_per_epoch = settings.schedule == "step" or settings.schedule_interval == "epoch"
        length = epoch_count if self._is_per_epoch else step_count
        try:
            # Pass the run's length to any length parameter that the user has not set.
            length_names = _LENGTH_PARAMETERS & inspect.signature(factory).parameters.keys()
            length_arguments = dict.fromkeys(length_names - factory.keywords.keys(), length)
            self._scheduler = factory(optimizer, **length_arguments)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"recipe.schedule must create a scheduler from an optimiser: {error}"
            ) from error
        self._optimizer = optimizer
        self._scheduler_step_count = 0
        self._initial_rates = [group["lr"] for group in optimizer.param_groups]

    def advance_to(self, step: int, epoch: int, validation_losses: Sequence[float]) -> None:
        """Set the learning rates for one optimiser step.

        Args:
            step: Index of the optimiser step in the whole run, from 0.
            epoch: Index of the epoch, from 0.
            validation_losses: Validation losses of the completed epochs.

        Raises:
            UserError: If the schedule monitors the validation loss and there is none.
        """
        if self._scheduler_step_count == 0:  # Overwrite any rates that a checkpoint has restored.
            for group, rate in zip(self._optimizer.param_groups, self._initial_rates, strict=True):
                group["lr"] = rate
        monitors_loss = isinstance(self._scheduler, ReduceLROnPlateau)
        if monitors_loss and epoch and not validation_losses:
            raise UserError("recipe.schedule monitors the validation loss; set data.val_fraction.")

        if monitors_loss:
            required_step_count = len(validation_losses)
        elif self._is_per_epoch:
            required_step_count = epoch
        else:
            required_step_count = step
        while self._scheduler_step_count < required_step_count:
            with warnings.catch_warnings():
                # On resuming, the scheduler is stepped before this process's first optimiser step.
                warnings.filterwarnings("ignore", ".*`optimizer.step")
                if monitors_loss:
                    self._scheduler.step(validation_losses[self._scheduler_step_count])
                else:
                    self._scheduler.step()
            self._scheduler_step_count += 1
