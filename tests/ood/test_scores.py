"""The baseline out-of-distribution scores, and classes that are held out of training."""

import numpy as np
import pytest
from helpers import QUICK_OVERRIDES, run_cli, train_run, write_class_directories
from scipy.special import logsumexp, softmax
from sklearn.covariance import EmpiricalCovariance

import sarmtl
from sarmtl.errors import UserError
from sarmtl.io.storage import read_csv
from sarmtl.runs.results import read_results


def test_scores_match_their_definitions(tmp_path):
    overrides = *QUICK_OVERRIDES, "model=compact", "model.width=2", "data.simulated_chips=30"
    train_run(tmp_path, *overrides)
    model, split = sarmtl.load(tmp_path), sarmtl.datamodule(*overrides).split
    scores = model.compute_ood_scores(split.crops(split.test))
    features, logits = model.extract_features_and_logits(split.crops(split.test), None)
    assert np.allclose(scores["max_softmax"], softmax(logits.numpy(), 1).max(1))
    assert np.allclose(scores["energy"], -logsumexp(logits.numpy(), 1))

    training_features = model.extract_features_and_logits(split.crops(split.train), None)[0].numpy()
    labels = split.labels[split.train]
    class_means = np.array([training_features[labels == label].mean(0) for label in range(3)])
    covariance = EmpiricalCovariance().fit(training_features - class_means[labels]).covariance_
    covariance /= covariance.diagonal().mean()
    precision = np.linalg.inv(covariance + 1e-3 * np.eye(len(covariance)))
    differences = features.numpy()[:, None] - class_means
    distances = np.sqrt((differences @ precision * differences).sum(2)).min(1)
    assert np.allclose(scores["mahalanobis"], distances, rtol=1e-2)


def test_unknown_class_is_never_trained_on_and_is_scored_again_by_evaluate(tmp_path):
    overrides = "data.unknown_classes=T72", "data.per_class=3", "data.unlabelled=rest"
    results = train_run(tmp_path / "run", *QUICK_OVERRIDES, *overrides)
    assert results.classes == ["BMP2", "BTR70"]
    rows = read_csv(tmp_path / "run" / "split.csv")
    assert {row["part"] for row in rows if "T72" in row["path"]} == {"unknown"}
    assert results.counts.unknown == results.counts.test / 2
    assert list(results.rejection.area_by_score) == ["max_softmax", "energy", "mahalanobis"]

    run_cli("evaluate", tmp_path / "run", "--out", tmp_path / "evaluated")
    evaluated = read_results(tmp_path / "evaluated" / "results.json")
    assert evaluated.rejection.area_by_score == pytest.approx(results.rejection.area_by_score)
    assert evaluated.training_data == results.training_data


def test_every_chip_of_an_unknown_class_is_scored_in_a_random_split(tmp_path):
    write_class_directories(tmp_path, "abc", 10)
    overrides = *QUICK_OVERRIDES, f"data.root={tmp_path}", "protocol=folders"
    split = sarmtl.datamodule(*overrides, "data.unknown_classes=[c]").split
    assert (split.classes, len(split.unknown), len(split.train)) == (["a", "b"], 10, 16)
    with pytest.raises(UserError, match="has d, but the classes of the test chips are a, b, c"):
        sarmtl.datamodule(*overrides, "data.unknown_classes=d")
