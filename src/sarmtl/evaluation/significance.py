"""Two-sided paired significance tests of the difference in accuracy between two methods."""

from collections.abc import Sequence

import numpy as np
from scipy import signal, stats

# 60 is the least common multiple of 1 to 6, so a mean of binary outcomes over at most six seeds is
# an integer multiple of 1/60.
_QUANTISATION_STEPS = 60


def compute_chip_p_value(differences: Sequence[float]) -> float:
    """Compute the p-value of the exact sign-flip test over test chips.

    With one run per method, this is McNemar's test.

    Args:
        differences: For each test chip, the fraction of one method's runs that classified it
            correctly, minus the same fraction for the other method.
    """
    quantised = np.rint(np.multiply(differences, _QUANTISATION_STEPS)).astype(int)
    quantised = quantised[quantised != 0]
    if quantised.size == 0:
        return 1.0
    quantised //= np.gcd.reduce(np.abs(quantised))

    # The distribution of the sum of the positive differences if each sign is random.
    null_distribution = np.ones(1)
    magnitudes, counts = np.unique(np.abs(quantised), return_counts=True)
    for magnitude, count in zip(magnitudes, counts, strict=True):
        probabilities = np.zeros(magnitude * count + 1)
        probabilities[::magnitude] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        null_distribution = signal.convolve(null_distribution, probabilities)
    statistic = min(quantised[quantised > 0].sum(), -quantised[quantised < 0].sum())
    return float(np.clip(2 * null_distribution[: statistic + 1].sum(), 0, 1))


def compute_seed_p_value(differences: Sequence[float]) -> float | None:
    """Compute the p-value of the paired t-test on the accuracy difference of each seed.

    Returns:
        The p-value, or None if there are fewer than two `differences` or all are equal.
    """
    if len(differences) < 2 or np.ptp(differences) < 1e-9:
        return None
    return float(stats.ttest_1samp(differences, 0).pvalue)


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust `p_values` for multiple comparisons by Holm's method, leaving None entries as None."""
    sorted_tests = sorted(
        (p_value, index) for index, p_value in enumerate(p_values) if p_value is not None
    )
    test_count = len(sorted_tests)
    scaled_values = [
        p_value * (test_count - rank) for rank, (p_value, _) in enumerate(sorted_tests)
    ]
    monotonic_values = np.maximum.accumulate(scaled_values)
    adjusted_values: list[float | None] = [None] * len(p_values)
    for (_, index), p_value in zip(sorted_tests, monotonic_values, strict=True):
        adjusted_values[index] = min(float(p_value), 1.0)
    return adjusted_values
