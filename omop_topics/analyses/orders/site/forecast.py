"""The precision that the orders analysis will have under differential privacy, for `site check`."""

import math

import numpy as np

from omop_topics.analyses.orders.shared import private_release
from omop_topics.analyses.orders.shared.noisy_means import MAX_NOISE_SD
from omop_topics.analyses.orders.site.declarations import create_declared_reader
from omop_topics.analyses.orders.site.items import OrdersContext
from omop_topics.analyses.orders.site.order_sets import read_order_sets
from omop_topics.common.errors import Finding
from omop_topics.privacy.queries import TEST_FRACTION
lazy from omop_topics.privacy import topic_estimation

_FIX = "Ask the study lead for fewer analyses, a wider [cohort] or a larger mu"


def forecast_precision(context: OrdersContext, cohort_size: float, mu: float) -> list[Finding]:
    order_sets = read_order_sets(context)
    with create_declared_reader(context) as reader:
        timelines = reader.read_timelines(np.empty(0, np.int64))
    person_ids, counts = timelines.count_person_items(np.arange(len(timelines.person)))
    scale = cohort_size / max(context.snapshot.cohort_size, 1)
    train_count = len(person_ids) * scale * (1 - TEST_FRACTION)
    model_mu = mu * math.sqrt(private_release.get_model_fraction(order_sets is not None))
    resolved_count = topic_estimation.forecast_resolved_topic_count(counts, train_count, model_mu)
    topic_counts = context.settings.k or private_release.DEFAULT_TOPIC_COUNTS
    supported = [count for count in topic_counts if resolved_count >= topic_estimation.MIN_RESOLVED_FRACTION * count]
    topic_count = max(supported, default=min(topic_counts))
    if supported:
        topics = Finding("ok", f"About {topic_count} order topics will be fitted, and should exceed the noise.")
    else:
        message = (
            f"The noise allows about {resolved_count} of {topic_count} order topics, so this site's will probably not "
            "be released. It still scores the network's model."
        )
        topics = Finding("warning", message, f"{_FIX}, or a smaller k.")

    method_count = 2
    if order_sets:
        uses, _ = order_sets.read_uses(context.snapshot, reader)
        person_ids, method_count = np.unique(timelines.person[uses.admission]), 3
    encoding = private_release.create_encoding(method_count, [(0, index) for index in range(1, method_count)])
    sum_sd = encoding.l2_bound / (mu * math.sqrt(private_release.LONGEST_HORIZON_FRACTION))
    noise_sd = math.sqrt(2) * sum_sd / max(len(person_ids) * scale * TEST_FRACTION, 1)
    if noise_sd > MAX_NOISE_SD:
        message = f"AUC, precision and recall will have a noise SD above {MAX_NOISE_SD}, and will not be reported."
        return [topics, Finding("warning", message, f"{_FIX}. `site report` gives exact values at the site.")]
    message = f"At the longest horizon, AUC, precision and recall will have a noise SD of about {noise_sd:.1g}."
    return [topics, Finding("ok", message)]
