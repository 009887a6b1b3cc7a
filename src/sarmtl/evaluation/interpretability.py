"""Interpretability: a t-SNE embedding of a network's features, and its saliency maps."""

import base64

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from sarmtl import hardware
from sarmtl.data.channels import compute_mean_magnitude
from sarmtl.data.cropping import crop_centre
from sarmtl.data.derived_masks import derive_mask
from sarmtl.data.sampling import subsample_evenly
from sarmtl.data.split import Split
from sarmtl.inference.batching import choose_batch_size
from sarmtl.inference.runner import Runner
from sarmtl.io.images import encode_png
from sarmtl.io.masks import SHADOW, TARGET, UNLABELLED
from sarmtl.runs.results import Saliency, TsneProjection
from sarmtl.task_names import RECOGNITION
from sarmtl.tasks.tta import convert_depressions, match_depressions
from sarmtl.transforms.depression import get_depressions

_MIN_TSNE_CHIPS = 8
_MAX_TSNE_CHIPS = 1000
_MAX_SALIENCY_CHIPS = 256
_MAX_EXAMPLE_CHIPS = 6
_REGION_LABELS = {"target": TARGET, "shadow": SHADOW, "clutter": 0}


def _subsample_stratified(split: Split, rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `rows`, evenly spaced after sorting them by class."""
    return subsample_evenly(rows[np.argsort(split.labels[rows], kind="stable")], max_count)


def compute_tsne_projection(model: Runner, split: Split) -> TsneProjection | None:
    """Compute a t-SNE embedding of the input of the classifier's last layer.

    Returns:
        The embedding of a sample of the test and unknown chips, or None if there are too few
        chips or all have the same features.
    """
    from sklearn.manifold import TSNE

    candidate_rows = np.concatenate([split.test, split.unknown])
    rows = _subsample_stratified(split, candidate_rows, _MAX_TSNE_CHIPS)
    crops = split.crops(rows)
    depressions = get_depressions(split.records(rows))
    features = model.extract_features_and_logits(crops, depressions)[0].numpy()
    if len(rows) < _MIN_TSNE_CHIPS or not np.ptp(features, axis=0).any():
        return None
    tsne = TSNE(perplexity=min(30, len(rows) / 4), metric="cosine", max_iter=500, random_state=0)
    points = tsne.fit_transform(features - features.mean(0)).astype(float).round(2)
    labels = split.labels[rows].tolist()
    return TsneProjection(points=points.tolist(), labels=labels, classes=split.classes)


def _compute_attributions(model: Runner, crops: np.ndarray, depressions: list[float]) -> np.ndarray:
    """Compute |gradient × input| for the scaled crops, summed over channels: (N, H, W).

    The gradient is that of the predicted class's logit minus the mean logit.
    """
    images = torch.tensor(crops).to(model.device).float()
    angles = convert_depressions(model.spec, depressions)
    scaled = model.network.scale_input(images).requires_grad_()
    with torch.enable_grad(), hardware.disable_tf32():
        backbone_input = model.network.mark_steep_chips(
            *match_depressions(model.spec, scaled, angles)
        )
        logits = model.network.compute_outputs(backbone_input, [RECOGNITION])[RECOGNITION]
        margins = logits.amax(1) - logits.mean(1)
        (gradient,) = torch.autograd.grad(margins.sum(), scaled)
    return np.asarray((gradient * scaled.detach()).abs().sum(1).cpu())


def _encode_image_strip(images: np.ndarray) -> str:
    """Scale each of `images` (N, H, W) to 0–255, and encode them in one row as a base64 PNG."""
    grey_levels = images / (images.max((1, 2), keepdims=True) + 1e-30) * 255
    strip = np.hstack(list(grey_levels)).astype(np.uint8)
    return base64.b64encode(encode_png(Image.fromarray(strip))).decode()


def compute_saliency(model: Runner, split: Split) -> Saliency:
    """Compute the fractions of |gradient × input| on the target, the shadow and the clutter.

    The regions come from the ground-truth masks if any test chip has one. Otherwise they are
    derived from the images.
    """
    rows_with_masks = split.test[split.chips.has_ground_truth_mask()[split.test]]
    has_true_masks = len(rows_with_masks) > 0
    candidate_rows = rows_with_masks if has_true_masks else split.test
    rows = _subsample_stratified(split, candidate_rows, _MAX_SALIENCY_CHIPS)
    magnitudes = compute_mean_magnitude(split.crops(rows), split.chips.channel_format)
    if has_true_masks and split.chips.masks is not None:
        masks = crop_centre(split.chips.masks[rows], split.crop)
    else:
        masks = np.stack([derive_mask(magnitude) for magnitude in magnitudes])

    batch_maps = []
    for batch_rows in np.array_split(
        rows, len(rows) // choose_batch_size(model.crop, model.device) + 1
    ):
        crops = split.crops(batch_rows)
        depressions = get_depressions(split.records(batch_rows))
        batch_maps.append(_compute_attributions(model, crops, depressions))
    saliency_maps = np.concatenate(batch_maps)
    saliency_maps[masks == UNLABELLED] = 0
    saliency_maps /= saliency_maps.sum((1, 2), keepdims=True) + 1e-30

    saliency_fractions = {}
    area_fractions = {}
    for region, label in _REGION_LABELS.items():
        is_in_region = masks == label
        saliency_fractions[region] = np.where(is_in_region, saliency_maps, 0).sum((1, 2)).mean()
        area_fractions[region] = is_in_region.mean()

    example_indices = subsample_evenly(np.arange(len(rows)), _MAX_EXAMPLE_CHIPS)
    example_maps = torch.tensor(saliency_maps[example_indices])
    smoothed_maps = functional.avg_pool2d(example_maps, 3, stride=1, padding=1).numpy()
    return Saliency(
        count=len(rows),
        masks=split.mask_source if has_true_masks and split.mask_source else "derived",
        share=saliency_fractions,
        area=area_fractions,
        labels=[split.classes[label] for label in split.labels[rows[example_indices]]],
        chips=_encode_image_strip(np.sqrt(magnitudes[example_indices].astype(np.float32))),
        maps=_encode_image_strip(smoothed_maps),
    )
