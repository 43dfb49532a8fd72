"""The defaults and limits of the Dirichlet priors."""

MIN_PRIOR, MAX_PRIOR = 1e-4, 1e3
DEFAULT_TERM_PRIOR = 0.05


def get_default_prior(n_topics: int) -> float:
    """Return 0.1 per topic, with the sum capped at 5 so that the prior does not dominate a patient's tokens."""
    return min(0.1, 5 / n_topics)
