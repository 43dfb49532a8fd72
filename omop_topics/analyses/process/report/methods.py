"""The definitions and the methods paragraphs of the process section."""

from omop_topics.analyses.process.coordinator.pooling import CurveSet
from omop_topics.analyses.process.report.charts import format_label
from omop_topics.common.text_formatting import format_count
from omop_topics.reporting.blocks import Definitions


def build_definitions(curves: CurveSet) -> Definitions:
    entries = {
        "Variable": "A lab value, or whether a concept was recorded on a day, relative to each person's own mean.",
        "Event": "An admission, a discharge or another kind of visit.",
        "Curve": "The correlation of a variable with an event, for each number of days between them.",
        "Network": "All sites, pooled.",
    }
    if curves.is_private:
        entries["Curve"] += " It is a weighted mean of people's own correlations, and its interval is for that mean."
        entries["Shrinkage"] = (
            "A curve is smoothed and pulled towards zero, as far as its privacy noise warrants. Intervals and tests "
            "use the curve before shrinkage. A site's curves without noise are only in its local report "
            "(`omop-topics site report`)."
        )
    return Definitions(entries)


def build_methods(curves: CurveSet) -> list[str]:
    estimation = (
        "Each person's covariance with the event was projected onto a linear spline in the lag. All of a person's "
        "coefficients and Pearson denominators were scaled together to a bounded norm, summed over people and released "
        "with Gaussian noise. A curve was the ratio of the summed covariance to the summed denominator, at a site or "
        "over all sites, and was displayed after empirical Bayes shrinkage. Pointwise 95% intervals of the unshrunken "
        "curves included privacy noise and sampling error."
        if curves.is_private
        else "One Pearson correlation for each lag was computed over all people's pairs. Sites were pooled by adding "
        "sums reconstructed from their released statistics. Pointwise 95% intervals came from a delete-a-group "
        "jackknife over people."
    )
    return [
        f"We correlated {format_count(len(curves.variables), 'variable')} with healthcare events "
        f"({', '.join(map(format_label, curves.events))}) at lags of up to {format_count(curves.lags[-1], 'day')}. "
        "A variable was standardized within each person who had varying values on three or more days, and was "
        f"interpolated linearly between them. {estimation}",
        "Peaks were tested with a Bonferroni correction over lags, and differences between sites with Cochran's Q and "
        f"the same correction. Variables{' with a significant peak' if curves.is_private else ''} were clustered by "
        "the distances between their pooled curves, with single and average linkage.",
    ]
