"""Fit a trained network's `OodDetector` to its training chips and augmented copies of them.

A network memorises its training chips, so each threshold is calibrated on probes. A probe is a
randomly augmented training chip, which is compared only with chips of other objects.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarmtl.data.sampling import subsample_evenly
from sarmtl.data.split import Split
from sarmtl.experiment.image_fitting import fit_image_statistics
from sarmtl.inference.runner import Runner
from sarmtl.ood.detector import OodDetector
from sarmtl.settings import Augment
from sarmtl.sharing import SHARED_RESULTS
from sarmtl.tasks.presence import PRESENCE
from sarmtl.transforms.augmentation import IMAGE, augment_batch
from sarmtl.transforms.clutter_patches import ClutterPatchBank
from sarmtl.transforms.depression import get_depressions

_MAX_EMBEDDED_CHIP_COUNT = 4096
_MAX_PROBE_COUNT = 2048
_MAX_EMBEDDING_DIMENSIONS = 192
_AUGMENTATION_CHUNK_SIZE = 128
_PROBE_CHUNK_SIZE = 256
# The clipping level relative to the mean magnitude, as in MSTAR's contrast-enhanced images.
_CONTRAST_CLIP_FACTOR = 4
# This multiple of the mean variance is added to each variance before whitening, so that
# low-variance directions are not amplified.
_COVARIANCE_SHRINKAGE = 3
_MAHALANOBIS_SHRINKAGE = 1e-3  # Only keeps the covariance invertible.
_FAMILIARITY_QUANTILE = 0.03  # The fraction of probes below the familiarity threshold.
# `min_presence` is this quantile of the presence scores of training chips pasted into clutter.
_PRESENCE_QUANTILE = 0.05
# These augmentations approximate a new view of a known vehicle. Stronger ones would lower the
# threshold of a network that was trained without them, until it accepts unknown vehicles.
_PROBE_AUGMENTATION = Augment(shift=2, rotate=3, scatterers=0.3, clutter=0.5, shade=0.25)
_MAX_PROBE_ROTATION = 10  # degrees
_CALIBRATION_STRENGTHS = (0, 0.25, 0.5, 1, 1.5)
_MIN_CALIBRATION_ERRORS = 16  # A temperature cannot be fitted without misclassified chips.
_CANDIDATE_TEMPERATURES = torch.logspace(-0.7, 0.7, 71)  # From 0.2 to 5.
# The required number of misclassifications is capped at this fraction of the probe count.
_MAX_REQUIRED_ERROR_RATE = 1 / 16
_MAX_PROBES_PER_CHIP = 4


class _ChipEmbedder:
    """Computes the embeddings and logits of a split's chips, with or without augmentation.

    All augmentations draw from one seeded generator, so results depend on the order of the calls.
    """

    def __init__(self, model: Runner, split: Split) -> None:
        self.model = model
        self.split = split
        self._generator = torch.Generator(model.device).manual_seed(0)

    def embed_crops(self, crops: np.ndarray, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the embeddings and logits of `crops`, which show the chips `rows`."""
        return self.model.compute_embeddings(crops, get_depressions(self.split.records(rows)))

    def augment_rows(
        self, rows: np.ndarray, augmentation: Augment, clutter_bank: ClutterPatchBank | None = None
    ) -> np.ndarray:
        """Return augmented crops of `rows`, pasted into clutter if there is a `clutter_bank`."""
        chips, crop_size = self.split.chips, self.split.crop
        device = self.model.device
        chunk_size = _AUGMENTATION_CHUNK_SIZE if device.type == "cpu" else _MAX_PROBE_COUNT
        batches = []
        for chunk in np.array_split(rows, len(rows) // chunk_size + 1):
            batch = {IMAGE: torch.from_numpy(chips.images[chunk]).to(device)}
            batch = augment_batch(
                batch, crop_size, augmentation, self._generator, {}, chips.channel_format
            )
            crops = batch[IMAGE]
            if clutter_bank:
                crops = clutter_bank.paste(crops, self._generator)
            batches.append(crops.numpy(force=True))
        return np.concatenate(batches)

    def create_probes(self, rows: np.ndarray, augmentation: Augment) -> np.ndarray:
        """Return the result of `augment_rows`, which the jobs of a sweep share."""

        def augment_and_get_state() -> tuple[np.ndarray, Tensor]:
            return self.augment_rows(rows, augmentation), self._generator.get_state()

        key = rows.tolist(), augmentation, self._generator.get_state().tolist()
        crops, state = SHARED_RESULTS.get_or_compute(
            "probes", augment_and_get_state, key, self.split.chips
        )
        self._generator.set_state(state)
        return crops

    def embed_augmented_rows(
        self, rows: np.ndarray, augmentation: Augment, clutter_bank: ClutterPatchBank | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the embeddings and logits of the crops from `augment_rows`."""
        return self.embed_crops(self.augment_rows(rows, augmentation, clutter_bank), rows)


def _create_calibration_augmentation(strength: float) -> Augment:
    return Augment(
        shift=3,
        rotate=5 + 5 * strength,
        stretch=0.15 * strength,
        scatterers=0.3 + 0.5 * strength,
        occlude=24 * strength,
        clutter=1 + strength,
        saturate=4,
    )


def _enhance_contrast(crops: np.ndarray) -> np.ndarray:
    """Clip the highest magnitudes of `crops` (N, C, S, S), as 8-bit scenes and converters do."""
    limits = _CONTRAST_CLIP_FACTOR * crops.mean((2, 3), keepdims=True, dtype=np.float32)
    return np.asarray(np.minimum(crops, limits))


def _compute_block_weights(embeddings: Tensor, feature_count: int) -> Tensor:
    """Return weights (E,) that give two column blocks of `embeddings` equal mean norms.

    Args:
        embeddings: Centred embeddings (N, E).
        feature_count: The number of columns in the first block, which is the input of the
            classifier's last layer. The second block is the pooled last feature map.
    """
    norms = [
        block.norm(dim=1).mean().clamp(min=1e-12).expand(block.shape[1])
        for block in embeddings.tensor_split([feature_count], 1)
    ]
    return torch.cat(norms).reciprocal()


def _fit_whitening_projection(embeddings: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """Return a projection onto the principal components that whitens the within-class covariance.

    Args:
        embeddings: Centred embeddings (N, E).
        labels: The class indices (N,).
        shrinkage: The multiple of the mean variance that is added to each variance.
    """
    basis = torch.eye(embeddings.shape[1])
    if embeddings.shape[1] > _MAX_EMBEDDING_DIMENSIONS:
        rank = min(_MAX_EMBEDDING_DIMENSIONS, len(embeddings))
        _, _, basis = torch.svd_lowrank(embeddings, rank)
    residuals = (embeddings @ basis).double()
    for label in labels.unique():
        residuals[labels == label] -= residuals[labels == label].mean(0)
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    weights = (variances / (variances.mean() + 1e-30) + shrinkage).rsqrt()
    return basis.mm((directions * weights).float())


def _fit_class_means(detector: OodDetector, features: Tensor, labels: Tensor) -> OodDetector:
    """Return `detector` with the class means and tied covariance of `features` (N, F)."""
    with torch.random.fork_rng(devices=[]):
        centred = features - features.mean(0)
        whitening = _fit_whitening_projection(centred, labels, _MAHALANOBIS_SHRINKAGE)
    class_means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    return replace(detector, feature_whitening=whitening, class_means=class_means @ whitening)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature for `logits` (N, classes) that maximises the labels' likelihood."""
    losses = [
        functional.cross_entropy(logits / temperature, labels)
        for temperature in _CANDIDATE_TEMPERATURES
    ]
    return float(_CANDIDATE_TEMPERATURES[torch.stack(losses).argmin()])


def _embed_variants(
    embedder: _ChipEmbedder,
    crops: np.ndarray,
    rows: np.ndarray,
    clutter_bank: ClutterPatchBank | None,
) -> list[Tensor]:
    """Return the embeddings of `crops`, followed by those of each variant that the bank holds."""
    model = embedder.model
    variants = [embedder.embed_crops(crops, rows)[0]]
    if model.spec.mirror:
        variants.append(embedder.embed_crops(crops[..., ::-1].copy(), rows)[0])
    if embedder.split.chips.channel_format == "magnitude":
        variants.append(embedder.embed_crops(_enhance_contrast(crops), rows)[0])
    if clutter_bank:
        augmentation = Augment(flip=model.spec.mirror)
        variants.append(embedder.embed_augmented_rows(rows, augmentation, clutter_bank)[0])
    return variants


def _fit_embedding_bank(
    embedder: _ChipEmbedder,
    crops: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    clutter_bank: ClutterPatchBank | None,
) -> tuple[OodDetector, np.ndarray]:
    """Fit the projection and the embedding bank to several variants of each training crop.

    Args:
        embedder: Computes the embeddings.
        crops: The centre crops of `rows` (N, C, S, S).
        rows: The training rows (N,).
        labels: The training label of every row of the split.
        clutter_bank: The clutter patches that the model was trained with, if any.

    Returns:
        A detector without fitted thresholds, and the row of each embedding in its bank.
    """
    model = embedder.model
    variants = _embed_variants(embedder, crops, rows, clutter_bank)
    embeddings = torch.cat(variants)
    bank_rows = np.tile(rows, len(variants))

    mean = embeddings.mean(0)
    centred = embeddings - mean
    feature_count = model.extract_features_and_logits(crops[:1], None)[0].shape[1]
    weights = _compute_block_weights(centred, feature_count)
    bank_labels = torch.tensor(labels[bank_rows])
    whitening = _fit_whitening_projection(centred * weights, bank_labels, _COVARIANCE_SHRINKAGE)
    empty = mean.new_empty(0)
    detector = OodDetector(mean, weights[:, None] * whitening, bank=empty, templates=empty)
    # Round to float16, the precision at which checkpoints store the bank.
    bank = detector.project_embeddings(embeddings).half().float()
    detector = _fit_class_means(detector, variants[0][:, :feature_count], bank_labels[: len(rows)])
    return replace(detector, bank=bank), bank_rows


def _compute_probe_familiarities(
    detector: OodDetector,
    embeddings: Tensor,
    probe_objects: np.ndarray,
    bank_objects: np.ndarray,
    device: torch.device,
) -> Tensor:
    """Return each probe's similarity to the nearest embedding of another object in the bank."""
    bank = detector.bank.to(device)
    bank_ids = torch.from_numpy(bank_objects).to(device)
    projected_chunks = detector.project_embeddings(embeddings).to(device).split(_PROBE_CHUNK_SIZE)
    id_chunks = torch.from_numpy(probe_objects).to(device).split(_PROBE_CHUNK_SIZE)
    familiarities = [
        (projected @ bank.T).masked_fill_(ids[:, None] == bank_ids, -1).amax(1)
        for projected, ids in zip(projected_chunks, id_chunks, strict=True)
    ]
    return torch.cat(familiarities).cpu()


def _generate_calibration_batches(
    embedder: _ChipEmbedder, probe_rows: np.ndarray, probe_logits: Tensor, probe_labels: np.ndarray
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yield logits and labels of held-out chips, then of probes with increasing augmentation."""
    split = embedder.split
    held_out = subsample_evenly(
        np.concatenate([split.val, split.calibration]), _MAX_EMBEDDED_CHIP_COUNT
    )
    if len(held_out):
        _, logits = embedder.embed_crops(split.crops(held_out), held_out)
        yield logits, split.labels[held_out]
    yield probe_logits, probe_labels
    for strength in _CALIBRATION_STRENGTHS:
        augmentation = _create_calibration_augmentation(strength)
        _, logits = embedder.embed_augmented_rows(probe_rows, augmentation)
        yield logits, probe_labels


def _collect_calibration_set(
    embedder: _ChipEmbedder, probe_rows: np.ndarray, probe_logits: Tensor, probe_labels: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return logits and labels that include enough misclassifications to fit a temperature."""
    min_error_count = min(_MIN_CALIBRATION_ERRORS, len(probe_rows) * _MAX_REQUIRED_ERROR_RATE)
    logits = probe_logits[:0]
    labels = torch.zeros(0, dtype=torch.long)
    batches = _generate_calibration_batches(embedder, probe_rows, probe_logits, probe_labels)
    for batch_logits, batch_labels in batches:
        logits = torch.cat([logits, batch_logits])
        labels = torch.cat([labels, torch.tensor(batch_labels)])
        if (logits.argmax(1) != labels).sum() >= min_error_count:
            break
    return logits, labels


def _select_training_rows(labels: np.ndarray) -> np.ndarray:
    """Return a subsample, stratified by class, of the rows whose label is not -1."""
    rows = np.flatnonzero(labels >= 0)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return subsample_evenly(rows, _MAX_EMBEDDED_CHIP_COUNT)


def extend_ood_detector(
    detector: OodDetector, model: Runner, split: Split, labels: np.ndarray
) -> OodDetector:
    """Add training chips to the detector of a network whose embeddings are unchanged.

    The thresholds and the temperature are kept. See `fit_ood_detector` for the arguments.
    """
    assert detector.replay_features is not None
    assert detector.replay_labels is not None
    assert detector.feature_whitening is not None
    assert detector.class_means is not None
    embedder = _ChipEmbedder(model, split)
    rows = _select_training_rows(labels)
    embeddings = torch.cat(_embed_variants(embedder, split.crops(rows), rows, None))
    feature_count = detector.replay_features.shape[1]
    whitened = embeddings[: len(rows), :feature_count] @ detector.feature_whitening
    new_class_means = [
        whitened[labels[rows] == label].mean(0, keepdim=True)
        for label in range(len(detector.class_means), len(split.classes))
    ]
    probe_embeddings, _ = embedder.embed_augmented_rows(rows, _PROBE_AUGMENTATION)
    return replace(
        detector,
        bank=torch.cat([detector.bank, detector.project_embeddings(embeddings).half().float()]),
        class_means=torch.cat([detector.class_means, *new_class_means]),
        replay_features=torch.cat([detector.replay_features, probe_embeddings[:, :feature_count]]),
        replay_labels=torch.cat([detector.replay_labels, torch.tensor(labels[rows])]),
    )


def fit_ood_detector(
    model: Runner,
    split: Split,
    labels: np.ndarray,
    clutter_bank: ClutterPatchBank | None = None,
    rotation: float = 0,
) -> OodDetector:
    """Fit the detector that gives each prediction a status and a calibrated confidence.

    Args:
        model: A model that was trained on `split`.
        split: The run's chips. Test chips are not used, and validation and calibration chips are
            used only to fit the temperature.
        labels: The class index that each row was trained with, or -1.
        clutter_bank: The clutter patches that the model was trained with, if any.
        rotation: The maximum rotation of the training augmentation, in degrees. Probes use the
            same rotation, clamped to between 3 and 10 degrees.
    """
    torch.manual_seed(0)
    embedder = _ChipEmbedder(model, split)
    rows = _select_training_rows(labels)
    crops = split.crops(rows)
    detector, bank_rows = _fit_embedding_bank(embedder, crops, rows, labels, clutter_bank)

    probe_rows = subsample_evenly(rows.repeat(_MAX_PROBES_PER_CHIP), _MAX_PROBE_COUNT)
    rotation = min(max(rotation, _PROBE_AUGMENTATION.rotate), _MAX_PROBE_ROTATION)
    augmentation = _PROBE_AUGMENTATION.model_copy(update={"rotate": rotation})
    probes = embedder.create_probes(probe_rows, augmentation)
    probe_embeddings, probe_logits = embedder.embed_crops(probes, probe_rows)
    familiarities = _compute_probe_familiarities(
        detector,
        probe_embeddings,
        split.objects[probe_rows],
        split.objects[bank_rows],
        model.device,
    )

    calibration_logits, calibration_labels = _collect_calibration_set(
        embedder, probe_rows, probe_logits, labels[probe_rows]
    )
    if clutter_bank:
        pasted_crops = embedder.augment_rows(probe_rows, Augment(), clutter_bank)
        presence = model.classify_single_view(pasted_crops)[PRESENCE]
        detector = replace(detector, min_presence=float(np.quantile(presence, _PRESENCE_QUANTILE)))
    image_fields = SHARED_RESULTS.get_or_compute(
        "image statistics",
        partial(fit_image_statistics, model.spec, split, crops),
        (rows.tolist(), split.train.tolist(), model.spec.transposed),
        split.chips,
    )
    assert detector.feature_whitening is not None
    return replace(
        detector,
        replay_features=probe_embeddings[:, : len(detector.feature_whitening)].clone(),
        replay_labels=torch.tensor(labels[probe_rows]),
        min_familiarity=float(familiarities.quantile(_FAMILIARITY_QUANTILE)),
        temperature=fit_temperature(calibration_logits, calibration_labels),
        **image_fields,
    )
