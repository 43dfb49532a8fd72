"""The precision to expect of the cases analysis under differential privacy, for `site check`."""

import math

from omop_topics.analyses.cases.shared import private_release
from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.eligibility import create_eligible_admissions
from omop_topics.common.errors import Finding
from omop_topics.privacy.intervals import Z_95
from omop_topics.privacy.queries import TEST_FRACTION

ASSUMED_RATE, TARGET_HALF_WIDTH, MAX_PREVALENCE_HALF_WIDTH = 0.9, 0.1, 0.05
_FIX = "A study with fewer analyses, or a larger mu, has less noise."


def compute_required_class_size(noise_sd: float) -> float:
    """Return the people in a class for whom a rate of ASSUMED_RATE has a 95% interval of ±TARGET_HALF_WIDTH."""
    variance, sampling = (TARGET_HALF_WIDTH / Z_95) ** 2, ASSUMED_RATE * (1 - ASSUMED_RATE)
    noise = noise_sd**2 * (ASSUMED_RATE**2 + (1 - ASSUMED_RATE) ** 2)
    return (sampling + math.sqrt(sampling**2 + 4 * variance * noise)) / (2 * variance)


def forecast_precision(context: CasesContext, cohort_size: float, mu: float) -> list[Finding]:
    snapshot = context.snapshot
    sampled_count = create_eligible_admissions(snapshot, context.settings).person_count
    adult_count = max(cohort_size * sampled_count / max(snapshot.cohort_size, 1), 1)
    # At a prevalence of one half, the four cells' noise adds up to the variance of one.
    half_width = min(Z_95 / (mu * math.sqrt(private_release.AGREEMENT_FRACTION / 2)) / adult_count, 1)
    message = f"Privacy noise adds about ±{math.ceil(100 * half_width)} points to the prevalence by notes and by codes."
    findings = [
        Finding("ok", message) if half_width <= MAX_PREVALENCE_HALF_WIDTH else Finding("warning", message, _FIX)
    ]

    def format_class_size(fraction: float, scored_fraction: float) -> str:
        noise_sd = math.sqrt(2 / (fraction * private_release.OVERALL_FRACTION)) / mu
        return f"{10 * math.ceil(compute_required_class_size(noise_sd) / scored_fraction / 10):,}"

    rule_fraction = private_release.RULE_FRACTION * private_release.compute_scoring_fraction(context.settings, True)
    message = (
        "With privacy noise, a sensitivity to within 10 points takes about "
        f"{format_class_size(rule_fraction, 1)} labelled cases for the fixed rules, and "
        f"{format_class_size(private_release.MODEL_FRACTION, TEST_FRACTION)} for this site's model. Specificity takes "
        f"as many non-cases, and a stratum about three times as many of its own. {_FIX}"
    )
    return [*findings, Finding("ok", message)]
