"""The objective of a hyperparameter search, which is a validation metric and never a test one."""

import math

from sarmtl.errors import UserError
from sarmtl.runs.results import Results

_NO_VALIDATION_MESSAGE = "A search compares validation scores. Set data.val_fraction above 0."


class Objective:
    """One validation metric, taken at the epoch whose weights a job keeps.

    Attributes:
        is_search: Whether the sweeper optimises the returned score.
        is_minimised: Whether lower scores are better.
        name: Name of the metric.
    """

    def __init__(self, name: str | None, direction: object) -> None:
        """Select the metric.

        Args:
            name: `val_error`, or a logged metric that starts with `val_`. Defaults to
                `val_accuracy`, or to `val_error` for a search that minimises.
            direction: The sweeper's `direction`, or None if it does not optimise.

        Raises:
            UserError: If `name` does not start with `val_`.
        """
        self.is_search = direction is not None
        self.is_minimised = "minimize" in str(direction).lower()
        self.name = name or ("val_error" if self.is_minimised else "val_accuracy")
        if not str(self.name).startswith("val_"):
            raise UserError(
                f"objective={name} is not a validation metric. Its name must start with val_."
            )

    def check_validation_split(self, val_fraction: object, protocol: str) -> None:
        """Raise a UserError before training if a search cannot have a validation split."""
        may_define_split = protocol == "folders" or protocol.endswith((".yaml", ".yml"))
        if self.is_search and not (val_fraction or may_define_split):
            raise UserError(_NO_VALIDATION_MESSAGE)

    def compute_score(self, results: Results | None) -> float | None:
        """Return the value of the metric in `results`, which are None if the job failed.

        In a search, a failed job gets the worst possible score. Otherwise, the score is None for a
        job that failed or has no validation split.
        """
        if results is None:
            if not self.is_search:
                return None
            return math.inf if self.is_minimised else -math.inf
        metrics = results.validation
        if not metrics:
            if self.is_search:
                raise UserError(_NO_VALIDATION_MESSAGE)
            return None
        metrics["val_error"] = 1 - metrics["val_accuracy"]
        if self.name not in metrics:
            raise UserError(f"objective={self.name} is not one of {', '.join(metrics)}.")
        return metrics[self.name]
