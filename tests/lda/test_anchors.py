import numpy as np

from benchmarks.corpora import simulate_corpus
from omop_topics.lda.anchors import initialize_topics
from omop_topics.lda.matching import match_topics


def test_initialize_topics_overlapping_topics_approximates_them():
    corpus = simulate_corpus(3_000, 30, 500, 10, seed=4, test_person_count=0)
    counts = initialize_topics(corpus.train, 16, np.random.default_rng(0), 1)
    assert match_topics(corpus.true_topics, counts.T).mean_cosine > 0.93


def test_initialize_topics_several_blocks_is_independent_of_thread_count():
    matrix = simulate_corpus(2_000, 60, 5_000, 40, test_person_count=0).train
    one_thread, three_threads = (initialize_topics(matrix, 100, np.random.default_rng(0), count) for count in (1, 3))
    assert np.array_equal(one_thread, three_threads)
