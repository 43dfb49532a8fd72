import numpy as np

from omop_topics.lda.overclustering import cluster_topics


def test_cluster_topics_noise_and_duplicates_keeps_small_true_topic():
    large, small, *noise = np.eye(8, dtype=np.float32)
    topics = np.array([500 * large, 400 * large, 30 * small, *(20 * np.array(noise))])
    clusters = cluster_topics(topics, 2)
    assert clusters[0] == clusters[1] != clusters[2]
