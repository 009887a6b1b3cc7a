"""Tasks, their losses, and the weightings that combine the losses."""

from collections.abc import Mapping
from typing import Any

from sarmtl.errors import UserError
from sarmtl.models.ensemble import ENSEMBLE, Ensemble
from sarmtl.models.network import Network, NetworkSpec
from sarmtl.plugins import get_registered
from sarmtl.task_names import RECOGNITION, SEGMENTATION
from sarmtl.tasks.azimuth import Azimuth
from sarmtl.tasks.base import IGNORE, Task, View
from sarmtl.tasks.losses import CrossEntropyLoss, DiceLoss, FocalLoss
from sarmtl.tasks.presence import PRESENCE, Presence
from sarmtl.tasks.recognition import Recognition
from sarmtl.tasks.segmentation import Segmentation
from sarmtl.tasks.weighting import GradientWeighting, Weighting

__all__ = [
    "IGNORE",
    "TASKS",
    "CrossEntropyLoss",
    "DiceLoss",
    "FocalLoss",
    "GradientWeighting",
    "Task",
    "View",
    "Weighting",
    "build_network",
    "build_tasks",
]

TASKS: dict[str, type[Task]] = {
    RECOGNITION: Recognition,
    SEGMENTATION: Segmentation,
    "azimuth": Azimuth,
    PRESENCE: Presence,
}
"""Registry of task classes, by the names used under the `loss` and `tasks` settings."""


def build_tasks(arguments_by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, Task]:
    """Instantiate registered tasks.

    Args:
        arguments_by_task: Constructor arguments by task name, as in `NetworkSpec.tasks`.

    Raises:
        UserError: If a task is not registered or rejects its arguments.
    """
    tasks = {}
    for name, arguments in arguments_by_task.items():
        try:
            task_class = get_registered("task", TASKS, name)
            tasks[name] = task_class(**arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"The settings of tasks.{name} are not valid: {error}") from error
    return tasks


def build_network(spec: NetworkSpec) -> Network:
    """Build an untrained network with one head for each task in `spec`."""
    if spec.model["name"] == ENSEMBLE:
        member_specs = map(NetworkSpec.model_validate, spec.model["members"])
        return Ensemble(spec, list(map(build_network, member_specs)))
    return Network(spec, {name: task.head for name, task in build_tasks(spec.tasks).items()})
