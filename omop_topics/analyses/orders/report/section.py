"""The report's section on the orders analysis."""

from collections.abc import Iterator

from omop_topics.analyses.orders.coordinator.results import OrdersResults
from omop_topics.analyses.orders.report import accuracy_section, models_section
from omop_topics.reporting.blocks import Definitions, Section

_DEFINITIONS = frozendict(
    {
        "Order topic": "A group of orders, diagnoses and results that tend to occur in the same admission's first day.",
        "Order set": "A hospital's predefined list of orders, from which a clinician chooses.",
        "Index time": "The time at which orders are suggested.",
        "Horizon": "How long after the index time an order still counts as placed.",
        "AUC": "The probability that an order that was placed ranks above one that was not. Random ranks give 0.5.",
        "Precision": "The fraction of the suggested orders that were placed.",
        "Recall": "The fraction of the placed orders that were suggested.",
    }
)


def _describe_methods(results: OrdersResults) -> Iterator[str]:
    settings = results.settings
    index_hours, horizons = (
        ", ".join(f"{hour:.3g}" for hour in hours) for hours in (settings.index_hours, settings.horizon_hours)
    )
    yield (
        "At each site, the orders, diagnoses, abnormal results and demographics of an admission's first 24 hours were "
        f"modelled as a mixture of topics. For held-out patients, orders not yet placed were ranked {index_hours} h "
        "after admission or, at sites with order sets, at each use of one. They were compared with the orders placed "
        f"within {horizons} h, in whole days at sites without times of day. AUC, and precision and recall of the top "
        f"{settings.top_n} (or of as many orders as the set offered), were averaged per person and then over people."
    )
    if results.is_private:
        yield (
            "Topics were estimated from differentially private sums over three quarters of the patients, with the "
            "largest number of topics that the noise allowed. Accuracy was estimated from such sums over the other "
            "quarter. Intervals and paired z tests included the noise and the sampling error."
        )
    else:
        yield (
            "Topics were fitted by Gibbs sampling, and their number was selected on a tuning split. Methods were "
            "compared by paired t tests. Small counts were suppressed, with no formal privacy guarantee."
        )
    yield "The sites' topics were merged into a network model, and each site scored every released model."


def build_section(results: OrdersResults) -> Section:
    return Section(
        "Predicting inpatient orders",
        [
            Definitions(_DEFINITIONS),
            *accuracy_section.build_accuracy_blocks(results),
            *models_section.build_topic_blocks(results),
            *models_section.build_transfer_blocks(results),
        ],
        [*accuracy_section.summarize_accuracy(results), *models_section.summarize_transfer(results)],
        summary_figure=accuracy_section.build_summary_figure(results),
        short_title="Orders",
        methods=list(_describe_methods(results)),
    )
