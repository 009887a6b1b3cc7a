"""The classical baselines of the multi-task paper, and their hyperparameter grids.

The keys of a grid are keyword arguments of its function. They are stored in `results.json` under
`tuned`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.ndimage import binary_fill_holes
from skimage.feature import canny
from skimage.filters import gaussian, threshold_otsu
from skimage.morphology import isotropic_closing
from sklearn.decomposition import PCA
from sklearn.ensemble import AdaBoostClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from sarmtl.data.cropping import crop_centre
from sarmtl.io.masks import SHADOW, TARGET

ParameterGrid = dict[str, list[Any]]


def _standardise_crops(crops: np.ndarray) -> np.ndarray:
    """Take the square root of `crops` (..., H, W), then standardise each crop."""
    values = np.sqrt(crops, dtype=np.float32)
    values -= values.mean((-2, -1), keepdims=True)
    return np.asarray(values / (values.std((-2, -1), keepdims=True) + 1e-12))


def _build_pipeline(
    chip_count: int, seed: int, crop_size: int, component_count: int, classifier: Any
) -> Any:
    """Build a pipeline of centre crop, standardisation, PCA and `classifier`."""

    def extract_pixel_features(crops: np.ndarray) -> np.ndarray:
        centres = crop_centre(crops, min(crop_size, crops.shape[-1]))
        return _standardise_crops(centres).reshape(len(crops), -1)

    pca = PCA(min(component_count, chip_count), svd_solver="randomized", random_state=seed)
    return make_pipeline(FunctionTransformer(extract_pixel_features), pca, classifier)


def build_svm(chip_count: int, seed: int, side: int, components: int, cost: float) -> Any:
    """Build an unfitted pipeline of PCA and an RBF support vector machine.

    Args:
        chip_count: Number of training chips, which limits the number of principal components.
        seed: Random seed of the PCA.
        side: Edge length of the centre crop, in pixels.
        components: Number of principal components.
        cost: Regularisation parameter `C`.
    """
    return _build_pipeline(chip_count, seed, side, components, SVC(C=cost, break_ties=True))


def build_adaboost(chip_count: int, seed: int, side: int, components: int, depth: int) -> Any:
    """Build an unfitted pipeline of PCA and AdaBoost on decision trees.

    Args:
        chip_count: Number of training chips, which limits the number of principal components.
        seed: Random seed of the PCA and the classifier.
        side: Edge length of the centre crop, in pixels.
        components: Number of principal components.
        depth: Maximum depth of each tree.
    """
    tree = DecisionTreeClassifier(max_depth=depth, max_features="sqrt")
    classifier = AdaBoostClassifier(tree, n_estimators=200, random_state=seed)
    return _build_pipeline(chip_count, seed, side, components, classifier)


def segment_with_otsu(crop: np.ndarray, sigma: float, power: float) -> np.ndarray:
    """Segment the target with one Otsu threshold, and the shadow with a second.

    Args:
        crop: Magnitudes (H, W).
        sigma: Standard deviation of the Gaussian smoothing, in pixels.
        power: Exponent applied to the normalised magnitudes before smoothing.

    Returns:
        Background, target and shadow labels (H, W).
    """
    smoothed = gaussian((crop / (crop.max() or 1)) ** power, sigma)
    is_target = smoothed > threshold_otsu(smoothed)
    # The reciprocal increases the contrast between dark pixels.
    reciprocal = 1 / (smoothed + 0.1 * smoothed.mean() + 1e-12)
    is_shadow = reciprocal > threshold_otsu(reciprocal[~is_target])
    return np.select([is_target, is_shadow], [TARGET, SHADOW]).astype(np.uint8)


def segment_with_canny(crop: np.ndarray, sigma: float, threshold: float, radius: int) -> np.ndarray:
    """Segment the target as the area that the Canny edges enclose after morphological closing.

    Args:
        crop: Magnitudes (H, W).
        sigma: Standard deviation of the Gaussian smoothing, in pixels.
        threshold: Upper hysteresis threshold. The lower threshold is half of it.
        radius: Radius of the closing, in pixels.

    Returns:
        Background and target labels (H, W).
    """
    edges = canny(_standardise_crops(crop), sigma, threshold / 2, threshold, mode="nearest")
    return np.asarray(binary_fill_holes(isotropic_closing(edges, radius)), np.uint8)


CLASSIFIERS: dict[str, tuple[Callable[..., Any], ParameterGrid]] = {
    "svm": (build_svm, {"side": [40, 48, 64], "components": [40, 80, 160], "cost": [3, 30]}),
    "adaboost": (build_adaboost, {"side": [48, 64], "components": [40], "depth": [5, 8, 11]}),
}
SEGMENTERS: dict[str, tuple[Callable[..., np.ndarray], ParameterGrid]] = {
    "otsu": (segment_with_otsu, {"sigma": [0, 1, 2, 3, 4], "power": [0.5, 0.75, 1]}),
    "canny": (
        segment_with_canny,
        {"sigma": [1, 1.5, 2.5], "threshold": [2, 3, 4.5], "radius": [3, 6]},
    ),
}
