"""Drawing the admissions for chart review."""

from functools import partial

import pyarrow as pa

from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.eligibility import (
    EligibilityCounts,
    apply_site_eligibility,
    build_random_key,
    create_eligible_admissions,
    get_requirements,
    require_eligible_admissions,
    require_source_rows,
)
from omop_topics.analyses.cases.site.splitting import create_private_rng
from omop_topics.site.cdm.snapshot import Snapshot

MAX_EXTRA_CHARTS = 9


def _select_first_rows(snapshot: Snapshot, rows_sql: str, row_count: int) -> pa.Table:
    order = build_random_key(snapshot, "person_id")
    return snapshot.db.sql(f"FROM ({rows_sql}) ORDER BY {order} LIMIT {row_count:d}").to_arrow_table()


def _draw_candidates(
    row_count: int, excludes_noteless: bool | None, context: CasesContext
) -> tuple[pa.Table, EligibilityCounts]:
    # Fail now, before any time is spent on chart review.
    require_source_rows(context.snapshot)
    counts = create_eligible_admissions(context.snapshot, context.settings, excludes_noteless)
    admissions = """
        SELECT visit_id AS visit_occurrence_id, NULL::INTEGER AS label, person_id,
               start_day AS admission_date, end_day AS discharge_date
        FROM case_eligible QUALIFY row_number() OVER (PARTITION BY person_index ORDER BY random_key) = 1"""
    return _select_first_rows(context.snapshot, admissions, row_count), counts


def _merge_candidates(
    context: CasesContext, row_count: int, excludes_noteless: bool | None
) -> tuple[pa.Table, EligibilityCounts]:
    task = partial(_draw_candidates, row_count, excludes_noteless)
    results = context.partition(get_requirements(context)).map(task, "Sampling admissions")
    sample, total_counts = next(results)
    for candidates, counts in results:
        context.snapshot.db.register("case_candidate", pa.concat_tables([sample, candidates]))
        sample, total_counts = (
            _select_first_rows(context.snapshot, "FROM case_candidate", row_count),
            total_counts + counts,
        )
    return sample, total_counts


def draw_review_sample(context: CasesContext, size: int) -> pa.Table:
    """Return admissions for chart review, in random order. A smaller sample is a prefix of a larger one.

    Under thresholds the sample exceeds `size` by up to MAX_EXTRA_CHARTS, because `size` is in the study protocol and
    an exact total could disclose a suppressed cell.
    """
    candidates, counts = apply_site_eligibility(partial(_merge_candidates, context, size + MAX_EXTRA_CHARTS))
    require_eligible_admissions(counts)
    # The number of extra charts depends on every sampled person, so one person could change several labels.
    if context.study.is_private:
        return candidates.slice(0, size)
    rng = create_private_rng(candidates["person_id"].to_numpy()[:size], context.study.seed, "review")
    return candidates.slice(0, size + int(rng.integers(MAX_EXTRA_CHARTS + 1)))
