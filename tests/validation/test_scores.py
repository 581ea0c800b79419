"""Scores agree with their peers, and their confidence intervals cover the truth."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.metrics import precision_score, recall_score

from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.validation.estimates import ScoreEstimate, by_class, estimates
from maxmargin.validation.scores import Evaluation


def test_the_estimates_agree_with_peers():
    random = np.random.default_rng(0)
    truth, scores = random.integers(0, 2, 200), random.normal(size=200).round(1)
    predicted = (scores + truth > 0.5) * 1
    evaluation = Evaluation("", ClassTarget("y", ("a", "b")), truth, predicted, None, None)
    own = by_class(evaluation)[1]
    assert own.precision.value == precision_score(truth, predicted)
    assert own.recall.value == recall_score(truth, predicted)
    wilson = binomtest(predicted[truth == 1].sum(), truth.sum()).proportion_ci(method="wilson")
    assert_allclose(own.recall[1:], wilson, atol=1e-4)
    assert ScoreEstimate(51234.5, 49000, 53500).shown == "51,200"


def peer_scores(truth, p, weight):
    of_classes = truth if p.shape[1] == 2 else np.eye(p.shape[1])[truth]
    ranked = p[:, 1] if p.shape[1] == 2 else p
    return {
        "accuracy": metrics.accuracy_score(truth, p.argmax(1), sample_weight=weight),
        "log_loss": metrics.log_loss(truth, p, sample_weight=weight),
        "roc_auc": metrics.roc_auc_score(truth, ranked, sample_weight=weight, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(
            of_classes, ranked, sample_weight=weight
        ),
    }


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_log_loss_and_areas_with_ties_are_scikit_learn_s(n_classes, is_weighted):
    random = np.random.default_rng(0)
    truth = random.integers(0, n_classes, (2, 300)).min(axis=0)
    p = softmax((np.eye(n_classes)[truth] + random.normal(size=(300, n_classes))).round(), axis=1)
    p[0] = np.eye(n_classes)[truth[0] - 1]  # Certain, and wrong.
    weight = random.exponential(size=300) if is_weighted else None
    target = ClassTarget("y", tuple("abcde"[:n_classes]))
    evaluation = Evaluation("", target, truth, p.argmax(1), None, p, weight)
    prior = np.tile(np.bincount(truth, evaluation.fractions), (300, 1))
    for found, given in [(evaluation.scores(), p), (evaluation.constant_scores(), prior)]:
        expected = peer_scores(truth, given, weight)
        assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_areas_are_undefined_with_one_class_and_skip_an_absent_one():
    target, p = ClassTarget("y", ("a", "b", "c")), np.array([[0.5, 0.3, 0.2], [0.1, 0.5, 0.4]])
    alone = Evaluation("", target, np.array([0, 0]), p.argmax(1), None, p)
    assert np.isnan([alone.scores()["roc_auc"], estimates(alone)["average_precision"].value]).all()
    assert replace(alone, truth=np.array([0, 2])).scores()["roc_auc"] == 1


def test_the_intervals_of_log_loss_and_the_areas_cover_the_truth():
    random, target = np.random.default_rng(0), ClassTarget("y", ("a", "b"))

    def drawn(n):
        p = expit(random.normal(-1, 1.5, n))
        truth, weight = (random.random(n) < p) * 1, random.uniform(1, 3, n)
        return Evaluation("", target, truth, (p > 0.5) * 1, None, np.c_[1 - p, p], weight)

    truths, names = drawn(300_000).scores(), ["log_loss", "roc_auc", "average_precision"]
    found = [estimates(drawn(500)) for _ in range(300)]
    covered = [
        [each[name].low < truths[name] < each[name].high for name in names] for each in found
    ]
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)


def test_the_intervals_of_a_regression_cover_the_truth():
    random, target = np.random.default_rng(0), NumericTarget("y", 0.0, 2.0)
    truths = {"r2": 0.75, "root_mean_squared_error": 1.0, "mean_absolute_error": (2 / np.pi) ** 0.5}
    covered = []
    for _ in range(400):
        y = random.normal(size=300)
        found = estimates(Evaluation("", target, y, random.normal(y, 0.5), None, None))
        covered.append([found[name].low < truths[name] < found[name].high for name in truths])
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.035)


@pytest.mark.parametrize("kind", ["weights", "groups"])
def test_error_bars_cover_the_truth(kind):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        groups = np.arange(300) // 10 if kind == "groups" else None
        weight = 1e-3 * random.exponential(size=300) if kind == "weights" else None
        errors = random.normal(size=300)
        errors = errors if groups is None else 0.6 * errors + 0.8 * random.normal(size=30)[groups]
        y = random.integers(0, 2, 300)
        of_numbers = Evaluation("", NumericTarget("y", 0, 1), y, y + errors, None, None)
        of_labels = Evaluation("", ClassTarget("y", ("a", "b")), y, y ^ (errors > 0), None, None)
        sizes, hits = (
            estimates(replace(each, weight=weight, groups=groups))
            for each in (of_numbers, of_labels)
        )
        truths = (sizes["mean_absolute_error"], (2 / np.pi) ** 0.5), (hits["accuracy"], 0.5)
        covered.append([found.low < truth < found.high for found, truth in truths])
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)
