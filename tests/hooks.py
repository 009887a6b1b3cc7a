"""Lightning callbacks and plugins that tests reference by `_target_`."""

import os
import signal

import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision

GRADIENT_NORMS = []  # The gradient norms that `Gradients` recorded in the latest run.


class SigtermCallback(Callback):
    """Send SIGTERM to this process in the zero-based `epoch`, if the variable STOP is set."""

    def __init__(self, epoch=1):
        self.epoch = epoch

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if trainer.current_epoch == self.epoch and os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)


class PreemptionCallback(Callback):
    """Simulate a Slurm preemption, unless the run was resumed from a checkpoint.

    The second epoch receives SIGTERM, and the third receives SIGUSR2, which submitit handles.
    """

    def on_train_epoch_start(self, trainer, module):
        if trainer.ckpt_path is not None:
            return
        if trainer.current_epoch == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.current_epoch == 2:
            os.kill(os.getpid(), signal.SIGUSR2)


class GradientNormRecorder(Callback):
    """Record the total gradient norm at each optimiser step in `GRADIENT_NORMS`."""

    def on_train_start(self, trainer, module):
        GRADIENT_NORMS.clear()
        (optimizer,) = trainer.optimizers
        original_step = optimizer.step

        def record_norm_and_step(closure=None):
            loss = None if closure is None else closure()
            gradients = [
                parameter.grad for parameter in module.parameters() if parameter.grad is not None
            ]
            GRADIENT_NORMS.append(float(torch.nn.utils.get_total_norm(gradients)))
            original_step()
            return loss

        optimizer.step = record_norm_and_step


def create_cpu_float16_plugin():
    """Create a CPU version of the float16 precision plugin that Lightning uses on a T4 GPU.

    The initial loss scale is large enough for the first steps to overflow.
    """
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))
