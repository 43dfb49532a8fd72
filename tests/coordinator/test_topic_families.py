import numpy as np
import pytest
from scipy import sparse

from omop_topics.coordinator.topic_families import (
    classify_family,
    compute_rate_bounds,
    compute_term_scales,
    find_families,
    is_local_topic,
    scale_topics,
)


def classify_words(null_cosine=1.0, **sites):
    """Return each family's kind. Each site's topics are words, whose letters are terms, the most distinctive first."""
    topics = [(site, word) for site, words in sites.items() for word in words.split()]
    counts = np.array([[word.count(letter) for letter in "abcdefghijklmnop"] for _, word in topics], float)
    site_indices = np.unique([site for site, _ in topics], return_inverse=True)[1]
    site_counts = [sparse.csr_array(counts[site_indices == index]) for index in range(len(sites))]
    families = find_families(
        scale_topics(site_counts, compute_term_scales(site_counts)),
        site_indices,
        np.full((len(topics), len(topics)), null_cosine),
        np.array([ord(word[0]) - ord("a") for _, word in topics]),
    )
    return {
        " ".join(sorted(topics[index][1] for index in members)): classify_family(
            [topics[index][0] for index in members], is_local=True
        )
        for members in families
    }


def test_find_families_three_topics_to_one_is_split():
    assert classify_words(a="abcdef gh ij", b="ab cd ef gh kl") == {
        "ab abcdef cd ef": "split",
        "gh gh": "shared",
        "ij": "local",
        "kl": "local",
    }


def test_find_families_same_split_at_several_sites_is_split():
    assert set(classify_words(a="abcd", b="abcd", c="ab cd", d="ab cd").values()) == {"split"}


def test_find_families_frequent_term_leaves_local_topics_local():
    assert classify_words(a="pab pcd", b="pab pef") == {"pab pab": "shared", "pcd": "local", "pef": "local"}


@pytest.mark.parametrize(("words", "expected"), [("ab", {"ab": "local"}), ("ab abc", {"ab": "local", "abc": "local"})])
def test_find_families_single_site_has_only_local_topics(words, expected):
    assert classify_words(a=words) == expected


def test_find_families_topics_combined_at_one_site_of_four_stay_separate():
    assert classify_words(a="aabbcd", b="ab cd", c="ab cd", d="ab cd") == {
        "aabbcd ab ab ab": "shared",
        "cd cd cd": "shared",
    }


def test_find_families_topic_separate_at_most_sites_stays_separate_from_a_near_duplicate():
    families = classify_words(a="abcde", b="abcd bcde", c="abcd bcde", d="abcd bcde")
    assert set(families.values()) == {"shared"}
    assert len(families) == 2


@pytest.mark.parametrize(("word", "is_separate"), [("cdabab", True), ("ababcd", False)])
def test_find_families_blend_leaves_family_only_if_named_after_another(word, is_separate):
    assert (word in classify_words(a=word, b="ab cd", c="ab cd", d="ab cd")) == is_separate


@pytest.mark.parametrize(
    ("null_cosine", "expected"), [(1, {"a": "local", "abcdef": "local"}), (0.5, {"a abcdef": "shared"})]
)
def test_find_families_partly_suppressed_topic_is_shared_only_if_size_explains_it(null_cosine, expected):
    assert classify_words(null_cosine, a="abcdef", b="a") == expected


def test_find_families_imprecise_topics_are_no_evidence_of_a_split():
    assert "split" not in classify_words(0.6, a="abcd", b="ab cd").values()


def test_find_families_topics_with_only_a_frequent_term_in_common_stay_separate():
    families = classify_words(a="ppab ppcd ppef ppgh", b="ppab ppcd ppef ppij")
    assert (families["ppgh"], families["ppij"]) == ("local", "local")


@pytest.mark.parametrize(
    ("topic_counts", "site_sizes", "noise_sd", "expected"),
    [
        pytest.param([500, np.nan], [10_000, 10_000], 0, True, id="absent at a large site"),
        pytest.param([500, np.nan], [10_000, 200], 0, False, id="other site too small"),
        pytest.param([500, np.nan, np.nan], [10_000, 200, 10_000], 0, True, id="small and large site"),
        pytest.param([500, np.nan], [10_000, 10_000], 100, False, id="too noisy"),
        pytest.param([12, 150], [200, 10_000], 0, False, id="own site too small"),
        pytest.param([600, 150], [10_000, 10_000], 0, True, id="same rates at a large own site"),
        pytest.param([50, 500], [1000, 10_000], 0, False, id="random sample"),
        pytest.param([500, 500, np.nan], [10_000] * 3, 0, False, id="present at one other site"),
    ],
)
def test_is_local_topic_depends_on_site_sizes_and_noise(topic_counts, site_sizes, noise_sd, expected):
    # Terms 0 and 1 are the topic's. Term 2 gives each site's smallest released count.
    person_counts = np.array([[count, count, 11] for count in topic_counts])
    bounds = compute_rate_bounds(person_counts, np.full_like(person_counts, noise_sd), np.array(site_sizes))
    is_local = is_local_topic(np.array([1, 1, 0]), np.ones(3), bounds, 0)
    assert classify_family(["north"], is_local=is_local) == ("local" if expected else "unmatched")
