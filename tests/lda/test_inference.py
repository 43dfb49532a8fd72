import subprocess
import sys

import numpy as np
import pytest
from support.planted_topics import build_disjoint_topics, draw_counts

from omop_topics.lda.inference import Topics, estimate_prior, infer_weights

TOPICS = np.array([[0.6, 0.3, 0.1, 0], [0.1, 0.2, 0.7, 0]])


def test_infer_weights_two_tokens_returns_exact_posterior_mean():
    prior = np.array([0.2, 0.5])
    joint = np.outer(TOPICS[:, 0], TOPICS[:, 2]) * (np.outer(prior, prior) + np.diag(prior))
    tokens = (joint.sum(axis=0) + joint.sum(axis=1)) / joint.sum()
    assert infer_weights([[1, 0, 1, 0]], TOPICS, prior)[0] == pytest.approx((prior + tokens) / 2.7, rel=1e-5)


def test_infer_weights_no_known_term_returns_prior_mean():
    weights = infer_weights([[0, 0, 0, 0], [0, 0, 0, 9]], TOPICS, [0.3, 0.1])
    assert weights == pytest.approx(np.array([[0.75, 0.25]] * 2))


def test_infer_weights_long_records_recovers_true_weights():
    topics = 0.5 * build_disjoint_topics(20) + 0.5 / 400
    counts, weights = draw_counts(topics, patient_count=20, tokens_per_patient=100_000)
    assert np.abs(infer_weights(counts, topics) - weights).max() < 0.015


def test_topics_weights_any_batch_depends_only_on_row():
    topics = build_disjoint_topics(20) + 0.002
    counts, _ = draw_counts(topics, patient_count=4_000)
    model = Topics(topics)
    batch_weights = model.weights(counts, n_jobs=3)
    assert np.array_equal(model.weights(counts[::-1], n_jobs=1)[::-1], batch_weights)
    assert np.array_equal(model.weights(counts[[7]])[0], batch_weights[7])
    assert model.weights(np.zeros((1, 400)))[0] == pytest.approx(np.full(20, 0.05))
    assert model.weights(counts[:0]).shape == (0, 20)


@pytest.mark.parametrize("concentration", [0.5, 5])
def test_estimate_prior_external_topics_recovers_true_prior(concentration):
    topics, prior = build_disjoint_topics(4), concentration * np.array([0.4, 0.3, 0.2, 0.1])
    counts, _ = draw_counts(topics, patient_count=2_000, prior=prior)
    assert estimate_prior(counts, topics) == pytest.approx(prior, rel=0.25)


@pytest.mark.parametrize(
    ("counts", "topics", "prior", "message"),
    [
        ([[1, 2]], TOPICS, None, "2 terms, but the topics have 4"),
        ([[1, -2, 0, 0]], TOPICS, None, "Counts must be"),
        ([[1, np.nan, 0, 0]], TOPICS, None, "Counts must be"),
        ([[1, 2]], [[1, np.nan]], None, "finite"),
        ([[1, 2, 0, 0]], TOPICS, [1, 2, 3], "prior"),
        ([[1, 2, 0, 0]], TOPICS, 0, "prior"),
        ([[1, 2]], np.zeros((0, 2)), None, "no topics"),
    ],
)
def test_infer_weights_invalid_input_raises_value_error(counts, topics, prior, message):
    with pytest.raises(ValueError, match=message):
        infer_weights(counts, topics, prior)


def test_inference_modules_on_import_do_not_load_sklearn():
    script = "import sys, omop_topics.lda.training, omop_topics.lda.evidence; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
