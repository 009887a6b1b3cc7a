"""`sarmtl evaluate` and `sarmtl audit`: testing a finished run on data with matching classes."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sarmtl.data.split import Split
from sarmtl.errors import UserError, format_bullets
from sarmtl.evaluation.adjusted import AdjustedTestSet
from sarmtl.evaluation.cost import measure_cost
from sarmtl.experiment.recording import record_results
from sarmtl.experiment.training_overlap import recover_training_fingerprints
from sarmtl.fingerprints import compute_fingerprint
from sarmtl.inference.adjustment.corrections import UserCorrections
from sarmtl.inference.model import Model, load
from sarmtl.io import run_files
from sarmtl.io.storage import read_csv, write_json
from sarmtl.loading.class_matching import find_class_indices
from sarmtl.loading.leakage import exclude_leaked_rows
from sarmtl.loading.splits import load_chips, resolve_data_paths
from sarmtl.notes import NoteKind, create_note
from sarmtl.ood.statuses import UNCHECKED, describe_statuses
from sarmtl.report.html_report import check_report_writable, list_audit_paths, write_run_report
from sarmtl.report.scores import format_audit_summary
from sarmtl.runs import directory as run_directory
from sarmtl.runs.results import Audit, Results, read_audit, read_results
from sarmtl.settings import SIMULATED, Data, DuplicateSettings, validate_data_settings
from sarmtl.task_names import SEGMENTATION
from sarmtl.tasks.tta import create_depression_notes
from sarmtl.transforms.depression import get_depressions

log = logging.getLogger(__name__)


def _read_training_settings(run: Path) -> dict[str, Any]:
    """Return the settings of `run`, or an empty dict for a standalone checkpoint."""
    if not (run / run_files.CONFIG).exists():
        return {}
    return run_directory.read_settings(run).as_plain_data()


def _collect_run_metadata(run: Path, model: Model) -> dict[str, Any]:
    """Return the fields that identify the evaluated run in results and audits."""
    settings = _read_training_settings(run)
    return {
        "name": settings.get("name", run.stem),
        "seed": settings.get("seed"),
        "run": str(run.resolve()),
        "trained_on_simulated": model.origin.simulated,
    }


def _resolve_data_settings(run: Path, model: Model, data_overrides: dict[str, Any]) -> Data:
    """Merge the run's data settings, `data_overrides` and the model's input requirements."""
    inherited = _read_training_settings(run).get("data", {})
    if "root" in data_overrides:
        inherited_keys = set(DuplicateSettings.model_fields)
        if data_overrides["root"] == SIMULATED:
            inherited_keys.add("simulated_chips")
        inherited = {key: value for key, value in inherited.items() if key in inherited_keys}
    elif not inherited:
        raise UserError(f"{run} does not record its data.root. Specify the directory with --root.")
    # Evaluation needs `data.unlabelled` and `data.clutter` only to exclude those directories from
    # the class directories, so a path that no longer exists is dropped.
    for key in "unlabelled", "clutter":
        if not os.path.exists(inherited.get(key) or ""):
            inherited.pop(key, None)
    model_requirements = {
        "crop": model.crop,
        "measured": 0,
        "shrink": model.spec.shrink,
        "channels": model.spec.channels.channels,
    }
    merged = inherited | model.spec.channels.model_dump() | data_overrides | model_requirements
    return resolve_data_paths(validate_data_settings(merged))


def _is_training_root(run: Path, data: Data) -> bool:
    """Return whether `data.root` is the directory that `run` was trained on."""
    root = _read_training_settings(run).get("data", {}).get("root")
    return root is not None and os.path.realpath(root) == os.path.realpath(str(data.root))


def _select_stored_test_set(run: Path, split: Split, protocol: str) -> Split:
    """Restrict the test rows to those in the stored random split of `run`."""
    if not (run / run_files.SPLIT).exists() or _read_training_settings(run)["protocol"] != protocol:
        return split
    paths = {row["path"] for row in read_csv(run / run_files.SPLIT) if row["part"] == "test"}
    is_stored = np.array([chip.path in paths for chip in split.records(split.test)])
    if not is_stored.any():
        return split
    text = "Only the test chips of the run's stored random split are scored."
    return replace(split, test=split.test[is_stored]).add_notes(create_note(NoteKind.SPLIT, text))


def load_test_set(
    run: Path,
    model: Model,
    data: Data,
    protocol: str,
    window_size: int,
    *,
    masks: bool,
    is_lenient: bool = False,
) -> Split:
    """Load test chips with the model's class indices, excluding those that it was trained on.

    Args:
        run: Run directory or checkpoint of `model`.
        model: The model to test.
        data: Location and decoding of the chips.
        protocol: Name or path of the protocol that selects the chips.
        window_size: Size in pixels of the window to decode from each chip.
        masks: Whether to load segmentation masks.
        is_lenient: Whether to accept images whose intensity scale is unknown.

    Returns:
        A split with empty training and validation rows.

    Raises:
        UserError: If the channels or classes do not match the model's, or no test chip remains.
    """
    spec = model.spec
    split = load_chips(
        data,
        protocol,
        lambda _: window_size,
        masks=masks,
        split_names=("test", "unknown"),
        polarisations=spec.polarisations,
        is_lenient=is_lenient,
        transposed=spec.transposed,
    )
    if split.selection.kind == "random" and _is_training_root(run, data):
        split = _select_stored_test_set(run, split, protocol)
    class_names = split.selection.labels
    labels = find_class_indices(model.classes, class_names)
    channel_count = split.chips.images.shape[1]
    if channel_count != spec.in_channels:
        raise UserError(
            f"The model takes {spec.in_channels} channels, but these chips have {channel_count}. "
            "Select channels with --data bands=NUMBER or --data polarisations=NAME."
        )
    unexpected_classes = sorted({class_names[row] for row in split.test if labels[row] < 0})
    if unexpected_classes:
        raise UserError(
            f"The model's classes are {', '.join(model.classes)}, but the data also has:"
            f"{format_bullets(unexpected_classes)}\n"
            "Choose a protocol or a directory with only the model's classes."
        )
    overlapping_classes = sorted({class_names[row] for row in split.unknown if labels[row] >= 0})
    if overlapping_classes:
        raise UserError(
            f"{protocol} needs a model that was not trained on {' or '.join(overlapping_classes)}. "
            "Train a model with that protocol."
        )
    training_fingerprints, notes = recover_training_fingerprints(run, model.origin, split)
    split = split.add_notes(*notes)
    split = exclude_leaked_rows(
        split, split.chips.fingerprints, training_fingerprints, "that the model was trained on"
    )
    test_rows = split.test
    if not len(test_rows):
        raise UserError("The model was trained on all of these chips, so the test set is empty.")
    split = split.add_notes(
        *create_depression_notes(spec, get_depressions(split.records(test_rows)))
    )
    if not model.ood_detector:
        (text,) = describe_statuses({UNCHECKED: len(test_rows)})
        split = split.add_notes(create_note(NoteKind.STATUS, text))
    # Evaluation draws no random split, so the results report a predefined one ("folders").
    if split.selection.kind == "random":
        split = split.replace_selection(kind="folders")
    no_rows = test_rows[:0]
    return replace(split, classes=model.classes, labels=labels, train=no_rows, val=no_rows)


def evaluate_run(
    run: Path,
    data_overrides: dict[str, Any],
    protocol: str | None,
    output_directory: Path,
    *,
    adjust: bool = True,
    stated: UserCorrections | None = None,
) -> Results:
    """Score a run, write the results to `output_directory`, and return them.

    Args:
        run: Run directory or checkpoint.
        data_overrides: Data settings, such as `root` and `masks`, that override the run's.
        protocol: Name or path of the protocol. Defaults to the run's.
        output_directory: New directory for the results.
        adjust: Whether to estimate and apply input corrections; see `Model.predict`. It is ignored
            for the data that the run was trained on, which is scored as it was after training.
        stated: Input corrections that the user specified.
    """
    run_directory.check_unused(output_directory)
    model = load(run)
    data = _resolve_data_settings(run, model, data_overrides)
    protocol = protocol or model.origin.protocol
    estimator = model.create_adjustment_estimator(
        adjust=adjust and not _is_training_root(run, data),
        stated=stated or UserCorrections(),
        data=data_overrides,
    )
    split = load_test_set(
        run,
        model,
        data,
        protocol,
        model.crop,
        masks=SEGMENTATION in model.tasks,
        is_lenient=estimator.conversions.allows_unknown_intensity_scale,
    )
    log.info(split.describe())
    adjusted = AdjustedTestSet(model, split, data, estimator) if estimator.is_active else None
    if adjusted:
        split = adjusted.split
    settings = _read_training_settings(run)
    settings["protocol"] = protocol
    settings["trained_on"] = model.origin.protocol
    recorded_data = data.model_dump(include={"root", "masks", *data_overrides})
    settings["data"] = settings.get("data", {}) | recorded_data
    identity = split.identity
    if training_identity := model.origin.identity:
        identity.network = training_identity.network
        identity.source = compute_fingerprint(
            (
                training_identity.chips,
                training_identity.masks,
                training_identity.targets,
                training_identity.source,
            )
        )
    metadata = _collect_run_metadata(run, model) | measure_cost(model) | {"settings": settings}
    if (run / run_files.RESULTS).exists():
        metadata["training_data"] = read_results(run / run_files.RESULTS).training_data
    return record_results(
        output_directory,
        split,
        model.tasks,
        model.run,
        identity,
        adjusted,
        model.compute_ood_scores,
        **metadata,
    )


def _choose_audit_path(run: Path, split: Split) -> Path:
    """Return the path of an earlier audit of `split`, or the first unused audit path."""
    for path in list_audit_paths(run):
        audit = read_audit(path)
        if (audit.fingerprint, audit.protocol) == (split.fingerprint, split.protocol):
            return path
    path = run / run_files.AUDIT
    number = 1
    while os.path.lexists(path):
        number += 1
        path = run / f"audit-{number}.json"
    return path


def audit_run(run: Path, data_overrides: dict[str, Any], protocol: str | None) -> Audit:
    """Audit a run, write the audit to its directory, and update its report.

    See `evaluate_run` for the arguments.
    """
    from sarmtl.evaluation.audit import measure_robustness  # SciPy is slow to import.
    from sarmtl.transforms.corruptions import CORRUPTION_WINDOW_SIZE

    if not (run / run_files.RESULTS).exists():
        raise UserError(f"{run} is not the directory of a finished run.")
    model = load(run)
    data = _resolve_data_settings(run, model, data_overrides)
    protocol = protocol or model.origin.protocol
    window_size = max(CORRUPTION_WINDOW_SIZE, model.crop)
    split = load_test_set(run, model, data, protocol, window_size, masks=True)
    audit_path = _choose_audit_path(run, split)
    check_report_writable(run, audit_path)
    data_metadata = {"source": split.source, "protocol": protocol, "fingerprint": split.fingerprint}
    audit = Audit.model_validate(
        _collect_run_metadata(run, model)
        | data_metadata
        | dict(measure_robustness(model, split))
        | {"root": data.root}
    )
    write_json(audit_path, audit.model_dump(mode="json"), replace=True)
    write_run_report(run)
    log.info(
        "%s\nAudit: %s\nReport: %s",
        format_audit_summary(audit),
        audit_path.resolve(),
        (run / run_files.REPORT).resolve(),
    )
    return audit
