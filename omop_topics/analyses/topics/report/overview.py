"""The topics section's definitions, its figure for the first screen, and its methods paragraphs."""

import numpy as np

from omop_topics.analyses.topics.coordinator.output_tables import GroupResults
from omop_topics.analyses.topics.report import charts
from omop_topics.analyses.topics.report.topics import LEVEL_NAMES
from omop_topics.analyses.topics.shared.settings import DEFAULT_GROUP, Settings
from omop_topics.common.settings_types import NETWORK
from omop_topics.common.text_formatting import format_list, format_truncated_list
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.privacy.topic_estimation import MIN_RESOLVED_FRACTION
from omop_topics.reporting.blocks import Figure

SUMMARY_TOPIC_COUNT = 6
DEFINITIONS = frozendict(
    {
        "Term": "A coded item in a record, such as a diagnosis. A phecode is a term that groups related ICD codes.",
        "Topic": "A set of terms that tend to occur in the same people. Each site learned its own.",
        "Network model": "The sites' topics, merged into one set.",
        "Family": "Similar topics from different sites, counted as one.",
        "Rate": "The fraction of a site's people who belong to a topic, or who have a term.",
        "Cosine": "How alike two topics are: 0 with no term in common, and 1 for the same topic.",
        "Distance": "How far one site's rate lies from the rate that another site's predicts. Lower transfers better.",
        "Perplexity": "How uncertain a model is about a person's other terms, given some of them. Lower is better.",
    }
)


def build_summary_figure(results: GroupResults) -> Figure | None:
    """Return each site's rates of the largest network topics, or None if no site released one."""
    aggregates = results.aggregates
    if NETWORK not in aggregates.models:
        return None
    topic_count = min(SUMMARY_TOPIC_COUNT, len(aggregates.models[NETWORK].topics))
    labels = [aggregates.format_topic_label(NETWORK, row) for row in range(topic_count)]
    # The chart has no intervals, so a small site's noise would look like a difference between sites.
    sites = [site for site in aggregates.sample_sizes if site not in aggregates.unresolved_fits]
    points = [
        {"topic": label, "site": site, "rate": rate}
        for site in sites
        for label, rate in zip(labels, aggregates.get_rates(site, NETWORK), strict=False)
        if np.isfinite(rate)
    ]
    if not points:
        return None
    title = "People in the topic" + (f", {aggregates.group}" if aggregates.group != DEFAULT_GROUP else "")
    chart = charts.build_site_rate_chart(points, labels, title)
    caption = "The network's largest topics, and the fraction of people in each, by site."
    if omitted_sites := [site for site in aggregates.sample_sizes if site not in sites]:
        caption += f" Not drawn, as their own models are mostly noise: {format_truncated_list(omitted_sites)}."
    return Figure("topics-summary", chart, caption)


def describe_methods(context: CoordinatorContext[Settings]) -> list[str]:
    """Return the paragraphs for the report's methods section."""
    settings = context.settings
    level = f" (conditions were coded as {LEVEL_NAMES[settings.terms]})" * ("conditions" in settings.domains)
    group_names = [group.name for group in settings.groups]
    groups = f" Separate models were fitted for {format_list(group_names)}." * (group_names != [DEFAULT_GROUP])
    topic_counts = format_list([str(k) for k in settings.k], "or")
    if context.study.is_private:
        fitting = (
            f"Each site estimated {topic_counts} topics from differentially private sums of terms, term pairs and "
            f"expected counts. A site's model was released only if the noise allowed {MIN_RESOLVED_FRACTION:.0%} of "
            "its topics. The released models were merged into a network model, which was then updated from all "
            "sites' noisy sums under it."
        )
        scoring = "Intervals included the added noise and sampling error."
    else:
        fitting = (
            f"Each site fitted latent Dirichlet allocation with {topic_counts} topics by Gibbs sampling, and released "
            "binned counts with small cells suppressed. The released models were merged into a network model."
        )
        scoring = "Perplexity was measured on people whom no model was fitted to."
    return [
        f"Each person was represented by the number of days on which each term was recorded, in "
        f"{format_list(settings.domains)}{level}.{groups} {fitting}",
        "Topics were matched between sites by cosine with the Hungarian method, and the mean cosine was tested by "
        "permuting terms within frequency strata. Each site then applied every model, and a person belonged to each "
        f"topic with a weight above {settings.threshold:g}. Stability was the correlation of matched topics' sizes in "
        f"one population, and transferability the distance from a log-log line between two sites' rates. {scoring}",
        "Each rate was compared between sites allowing for binomial sampling error and disclosure control, and the "
        "p-values were combined by Simes' method. The effect size was the typical rate ratio beyond chance.",
    ]
