"""Define and validate the typed records of `results.json` and `audit.json`."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from sarmtl.errors import UserError, format_validation_error
from sarmtl.io.storage import FORMAT_VERSION, read_json
from sarmtl.notes import Note
from sarmtl.runs.identity import Identity
from sarmtl.runs.migration import migrate_results
from sarmtl.settings import SIMULATED

Interval = tuple[float, float]


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow")

    def __getitem__(self, key: str) -> Any:
        """Return the value of `key` as plain data, as it is stored in the JSON file."""
        return self.model_dump(mode="json", include={key})[key]


class Score(NamedTuple):
    """One metric of one task, with its 95% confidence interval over chips."""

    task: str
    metric: str
    value: float
    interval: Interval | None
    unit: str


class GroupAccuracy(_Record):
    """The accuracy on a subset of `count` test chips."""

    count: int
    accuracy: float


class ClassScores(GroupAccuracy):
    """The scores of one class, whose `accuracy` equals its recall.

    Format 1 stored only `count` and `accuracy`.
    """

    precision: float | None = None
    recall: float | None = None
    f1: float | None = None


class Rejection(_Record):
    """The ROC curve for accepting known vehicles and rejecting unknown ones.

    Attributes:
        area: The area under the curve.
        unknown_accepted: The fraction of unknown chips accepted at each threshold.
        known_accepted: The fraction of known chips accepted at each threshold.
        by: The name of the score that is thresholded.
        unknown_rejected: The fraction of unknown chips rejected when 90% of known chips pass.
        unknown_status: The fraction of unknown chips with each status.
        area_by_score: The area under the curve of each baseline score, such as `energy`.
    """

    area: float
    unknown_accepted: list[float]
    known_accepted: list[float]
    by: str = "confidence"
    unknown_rejected: float | None = None
    unknown_status: dict[str, float] = {}
    area_by_score: dict[str, float] = {}


class Scores(_Record):
    """A model's scores on a test split, as fractions. A score is None without ground truth.

    Each task other than recognition and segmentation is an attribute with the task's name. It maps
    each metric to its value, and `METRIC_interval` to its confidence interval, as in
    `scores.azimuth["mean_error"]`.
    """

    accuracy: float | None
    accuracy_interval: Interval | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    calibration_error: float | None = None
    status: dict[str, float] = {}  # The fraction of chips with each status.
    accuracy_when_ok: float | None = None
    accuracy_outside_source: float | None = None
    majority_accuracy: float
    confusion: list[list[int]] | None
    by_class: dict[str, ClassScores] = {}
    by_serial: dict[str, GroupAccuracy] = {}
    by_depression: dict[str, GroupAccuracy] = {}
    by_azimuth: dict[str, GroupAccuracy] = {}
    rejection: Rejection | None = None
    iou: dict[str, float | None]
    iou_interval: dict[str, Interval | None]
    pixel_accuracy: float | None
    pixel_accuracy_interval: Interval | None
    units: dict[str, dict[str, str]] = {}  # The unit of every metric of each additional task.

    @property
    def metrics(self) -> list[Score]:
        """The metrics of all tasks, excluding those without a value."""
        scores = []

        def add_score(task: str, metric: str, value: Any, interval: Any, unit: str) -> None:
            if value is not None:
                scores.append(Score(task, metric, value, interval, unit))

        add_score("recognition", "accuracy", self.accuracy, self.accuracy_interval, "%")
        for label, iou in self.iou.items():
            add_score("segmentation", f"iou_{label}", iou, self.iou_interval[label], "")
        add_score(
            "segmentation", "pixel_accuracy", self.pixel_accuracy, self.pixel_accuracy_interval, "%"
        )
        for task, units in self.units.items():
            values = (self.model_extra or {}).get(task, {})
            for metric, unit in units.items():
                add_score(task, metric, values.get(metric), values.get(f"{metric}_interval"), unit)
        return scores


class TrainingSummary(_Record):
    """The duration, hardware and progress of training. `history` has each epoch's metrics."""

    train_seconds: float | None = None
    crops_per_second: float | None = None
    scored_epoch: int | None = None
    hardware: str | None = None
    devices: int | None = None
    precision: str | None = None
    history: list[dict[str, int | float]] = []

    @property
    def validation(self) -> dict[str, float]:
        """The `val_` metrics of the scored epoch. It is empty without a validation split."""
        metrics = self.history[self.scored_epoch - 1] if self.scored_epoch else {}
        return {name: value for name, value in metrics.items() if name.startswith("val_")}

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        has_scored_epoch = 0 < (self.scored_epoch or 0) <= len(self.history)
        if self.crops_per_second and not (self.hardware and has_scored_epoch):
            raise ValueError("hardware, scored_epoch or history is missing")
        return self


class SplitCounts(_Record):
    """The number of chips in each split."""

    train: int
    val: int
    test: int
    unknown: int
    unlabelled: int = 0
    calibration: int = 0


class TrainingDataCounts(_Record):
    """The numbers of chips that training was allowed to use, including validation chips."""

    labelled_measured: int
    labelled_simulated: int
    unlabelled_measured: int
    unlabelled_simulated: int


class MaskCounts(_Record):
    """The source of the masks, and the numbers of masks used for training and for scoring."""

    source: str | None
    train: int
    scored: int


class EvaluationMetadata(_Record):
    """The fields that identify the evaluated model and its test data."""

    format_version: int = FORMAT_VERSION
    name: str
    seed: int | None
    source: str
    protocol: str
    fingerprint: str
    notes: list[str]
    run: str | None = None
    trained_on_simulated: bool = False

    @property
    def caveat(self) -> str:
        """The label that must accompany scores that involve simulated data, or an empty string."""
        if self.source == SIMULATED:
            return "simulated chips"
        return "a model trained on simulated chips" if self.trained_on_simulated else ""

    @property
    def title(self) -> str:
        """The report heading, with the model's name, the protocol and any caveat."""
        title = f"{self.name} on {self.protocol}"
        return f"{title} ({self.caveat})" if self.caveat else title


class Results(TrainingSummary, Scores, EvaluationMetadata):
    """A run's `results.json`. Each key is an attribute, and also `results["KEY"]` as plain data."""

    note_records: list[Note] = []  # The entries of `notes` as typed records.
    settings: dict[str, Any]
    split: str
    complete: bool  # True if the chips are exactly those of a published protocol.
    shortfall: dict[str, int]  # The number of missing chips per category.
    counts: SplitCounts
    training_data: TrainingDataCounts | None = None  # Formats 1 and 2 did not store it.
    classes: list[str]
    masks: MaskCounts
    cut: dict[str, float] = {}  # The fractions of bright and masked pixels outside the crop.
    published: dict[str, Any] | None
    clutter_swapped: float | None = None
    parameters: int | None = None
    flops: int | None = None
    latency: float | None = None  # seconds
    transfer: dict[str, Any] | None = None
    tuned: dict[str, Any] | None = None
    identity: Identity
    versions: dict[str, str]


class Curve(_Record):
    """The accuracy at increasing levels of one corruption."""

    unit: str
    levels: list[int | float]
    accuracy: list[float]


class Calibration(_Record):
    """The accuracy and confidence in equal bins, and the expected calibration error."""

    error: float
    confidence: list[float]
    accuracy: list[float]
    count: list[int]


class Coverage(_Record):
    """The accuracy against the fraction of chips retained, for each confidence measure."""

    answered: list[float]  # The fraction of chips retained.
    accuracy: dict[str, list[float]]


class TsneProjection(_Record):
    """A two-dimensional projection of the chips' embeddings.

    Each label is an index into `classes`, or -1 for an unknown class.
    """

    points: list[tuple[float, float]]
    labels: list[int]
    classes: list[str]


class Saliency(_Record):
    """The distribution of saliency over image regions.

    Attributes:
        count: The number of chips measured.
        masks: The source of the masks that define the regions.
        share: Each region's fraction of the saliency.
        area: Each region's fraction of the pixels.
        labels: The class of each example chip.
        chips: A row of example chips, as a base64-encoded PNG.
        maps: The saliency maps of the example chips, as a base64-encoded PNG.
    """

    count: int
    masks: str
    share: dict[str, float]
    area: dict[str, float]
    labels: list[str]
    chips: str
    maps: str


class Robustness(_Record):
    """The measurements of an audit."""

    count: int
    notes: list[str]
    majority_accuracy: float
    accuracy: float
    target_removed: float | None  # The accuracy with the target removed.
    clutter_swapped: float | None  # The accuracy with the clutter of another class.
    curves: dict[str, Curve]
    calibration: Calibration
    uncalibrated: Calibration | None = None
    status: dict[str, float] = {}
    ground_rejected: float | None = None  # The `no_target` fraction after target removal.
    rejection: Rejection | None = None
    coverage: Coverage | None = None
    feature_map: TsneProjection | None = None
    saliency: Saliency | None = None


class Audit(Robustness, EvaluationMetadata):
    """The content of an `audit.json`. Format 1 did not store `root`."""

    root: str | None = None


def _validate_record[Record: BaseModel](
    path: Path, record_class: type[Record], content: dict[str, Any]
) -> Record:
    try:
        return record_class.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged:{format_validation_error(error)}") from error


def read_results(path: Path) -> Results:
    """Read and validate a `results.json` of any format version."""
    return _validate_record(path, Results, migrate_results(read_json(path)))


def read_audit(path: Path) -> Audit:
    """Read and validate an `audit.json` of any format version."""
    return _validate_record(path, Audit, read_json(path))
