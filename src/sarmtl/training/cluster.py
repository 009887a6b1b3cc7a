"""Slurm support: choosing the cluster environment and surviving preemption."""

import os
import signal
from typing import override

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from sarmtl.errors import UserError


def _count_slurm_tasks() -> int:
    """Return the number of Slurm tasks that run this command.

    A batch script runs once, however many tasks it reserved. Only srun starts one process per task.
    """
    is_under_srun = "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0"
    if not is_under_srun:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or 1)


def create_cluster_environment(devices_per_node: int, node_count: int) -> list[ClusterEnvironment]:
    """Create the Lightning plugin that determines how the training processes are launched.

    By default, Lightning runs one process per Slurm task, regardless of the requested devices.

    Args:
        devices_per_node: Number of devices requested on each node.
        node_count: Number of nodes that train the run together.

    Returns:
        A list of one plugin, or an empty list if Lightning's own detection is correct.

    Raises:
        UserError: If the number of Slurm tasks does not match the number of devices.
    """
    if "SLURM_NTASKS" not in os.environ or TorchElasticEnvironment.detect():
        return []
    task_count = _count_slurm_tasks()
    if task_count == node_count == 1:
        return [LightningEnvironment()]
    device_count = devices_per_node * node_count
    if task_count != device_count:
        raise UserError(
            f"Slurm runs this command in {task_count} tasks, but trainer.devices and "
            f"trainer.num_nodes request {device_count} devices. Use srun --ntasks=1, or one task "
            "per device."
        )
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(devices_per_node))  # Lightning requires it.
    return [SLURMEnvironment(auto_requeue=False)]


class SubmititSigtermCallback(Callback):
    """Restore submitit's SIGTERM handler after Lightning has replaced it.

    Slurm sends SIGTERM before the signal on which submitit requeues a preempted job. Lightning's
    handler would stop training on SIGTERM, and the job would never be requeued.
    """

    def __init__(self) -> None:
        """Save the current SIGTERM handler."""
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    @staticmethod
    def is_needed() -> bool:
        """Return whether this process was launched by submitit."""
        return "SUBMITIT_EXECUTOR" in os.environ

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._sigterm_handler)
