"""Person-level outputs that are never released: classifications, SHAP explanations and exact metrics."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from omop_topics.analyses.cases.shared.bounds import METRIC_NAMES, METRICS, compute_wilson_interval
from omop_topics.analyses.cases.shared.logistic_regression import Float64Array, compute_probabilities
from omop_topics.analyses.cases.shared.tables import CONCEPT_SEARCH, METHODS, STRATA
from omop_topics.analyses.cases.site import charts
from omop_topics.analyses.cases.site.learning import FittedModel
from omop_topics.analyses.cases.site.scored_cohort import ScoredCohort
from omop_topics.analyses.cases.site.splitting import BoolArray
from omop_topics.analyses.cases.site.validation import count_confusion_cells
from omop_topics.common.text_formatting import format_count
from omop_topics.reporting.blocks import Block, Caveat, CollapsibleBlock, Figure, Heading, Section, TableBlock

EXPLANATION_FEATURE_COUNT = 4
MAX_BEESWARM_PEOPLE = 500
MAX_BEESWARM_FEATURES = 15


def _explain_predictions(model: FittedModel, counts: csr_array) -> tuple[Float64Array, pa.Array]:
    """Return the log odds and the explanation of every admission, computed once per distinct row of counts."""
    # Rows are hashed by two random projections. Integer weights keep them exact, and collisions are negligible.
    weights = np.random.default_rng(0).integers(1, 2**40, (counts.shape[1], 2))
    _, first_indices, pattern_indices = np.unique(
        counts.astype(np.int64) @ weights, axis=0, return_index=True, return_inverse=True
    )
    distinct_counts = counts[first_indices]
    shap = model.tree_model.compute_shap_values(distinct_counts)
    top_columns = np.argsort(-np.abs(shap), axis=1, kind="stable")[:, :EXPLANATION_FEATURE_COUNT]
    mentions, values = (
        np.take_along_axis(array, top_columns, axis=1).tolist() for array in (distinct_counts.toarray(), shap)
    )
    reasons = [
        "; ".join(
            f"{model.names[column]}: {format_count(round(count), 'mention')} ({value:+.2f})"
            for column, count, value in zip(*row, strict=True)
        )
        or "No feature was stable, so everyone is classed alike"
        for row in zip(top_columns.tolist(), mentions, values, strict=True)
    ]
    return model.tree_model.predict_log_odds(distinct_counts)[pattern_indices], pa.array(
        reasons, pa.large_string()
    ).take(pattern_indices)


def classify_cohort(cohort: ScoredCohort, method: str) -> pa.Table:
    """Return one row per admission: the prediction of `method`, its explanation, the fixed rules and the label."""
    admission_count = len(cohort.admissions)
    if method in cohort.models:
        log_odds, reason = _explain_predictions(cohort.models[method], cohort.feature_counts[method])
        predictions, probability = log_odds > 0, pa.array(compute_probabilities(log_odds).round(3))
    else:
        predictions, probability = cohort.rule_predictions[method], pa.nulls(admission_count, pa.float64())
        criterion = "affirmed mention of a study concept" if method == CONCEPT_SEARCH else "diagnosis of the ICD rule"
        reason = pc.if_else(predictions, f"At least one {criterion}", f"No {criterion}")
    admissions = cohort.admissions.table
    return pa.table(
        {
            "person_id": admissions["person_id"],
            "visit_occurrence_id": admissions["visit_id"],
            "admission_date": admissions["start_day"],
            "discharge_date": admissions["end_day"],
            "is_case": predictions.astype(np.int8),
            "probability": probability,
            "reason": reason,
            **{rule: predictions.astype(np.int8) for rule, predictions in cohort.rule_predictions.items()},
            "label": pa.array(cohort.is_case.astype(np.int8), mask=~cohort.is_labelled),
            "in_test_part": pa.array(cohort.in_test.astype(np.int8), mask=~cohort.is_labelled),
        }
    )


def build_ohdsi_cohort(classified: pa.Table, cohort_definition_id: int) -> pa.Table:
    """Return the cases of `classified` in the four-column OHDSI cohort format."""
    cases = classified.filter(pc.field("is_case") == 1)
    return pa.table(
        {
            "cohort_definition_id": pa.repeat(cohort_definition_id, len(cases)),
            "subject_id": cases["person_id"],
            "cohort_start_date": cases["admission_date"],
            "cohort_end_date": cases["discharge_date"],
        }
    )


def _compute_beeswarm_offsets(values: Float64Array, bin_width: float) -> Float64Array:
    """Return vertical offsets in [-1, 1] that stack the `values` of each bin outwards from the axis."""
    bins = np.rint(values / bin_width).astype(np.int64)
    order = np.argsort(bins, kind="stable")
    rank_in_bin = np.empty(len(values))
    rank_in_bin[order] = np.arange(len(values)) - np.searchsorted(bins[order], bins[order])
    half_bin_size = np.bincount(bins - bins.min())[bins - bins.min()] / 2
    return np.asarray(0.85 * np.ceil(rank_in_bin / 2) * (-1) ** rank_in_bin / np.maximum(half_bin_size, 10))


def _build_beeswarm_figure(method: str, model: FittedModel) -> Figure:
    sampled_rows = np.random.default_rng(0).permutation(len(model.is_case))[:MAX_BEESWARM_PEOPLE]
    counts, shap = (
        model.counts[sampled_rows].toarray(),
        model.tree_model.compute_shap_values(model.counts[sampled_rows]).astype(float),
    )
    names = model.names[:MAX_BEESWARM_FEATURES]
    bin_width = max(float(np.ptp(shap)), 0.1) / 100
    rows = [
        {"feature": name, "shap": value, "offset": offset, "mentions": f"{count:.0f}" if count < 3 else "3 or more"}
        for index, name in enumerate(names)
        for value, offset, count in zip(
            shap[:, index], _compute_beeswarm_offsets(shap[:, index], bin_width), counts[:, index], strict=True
        )
    ]
    caption = f"{METHODS[method]}. Each dot is one of {len(sampled_rows):,} people sampled from the training split."
    return Figure(f"beeswarm_{method}", charts.build_beeswarm_chart(rows, names), caption)


def _format_exact_cells(predictions: BoolArray, is_case: BoolArray) -> list[Any]:
    """Return the table cells of the four metrics, followed by the four confusion counts."""
    cells = count_confusion_cells(predictions, is_case)

    def format_metric(successes: int, failures: int) -> str | None:
        low, high = compute_wilson_interval(successes, successes + failures)
        return (
            f"{successes / (successes + failures):.1%} ({100 * low:.1f}\N{EN DASH}{100 * high:.1f})"
            if successes + failures
            else None
        )

    return [
        *(format_metric(cells[successes], cells[failures]) for successes, failures in METRICS.values()),
        *cells.values(),
    ]


def _build_exact_metric_blocks(cohort: ScoredCohort) -> Iterator[Block]:
    if not cohort.is_labelled.any():
        return
    columns, models = [*METRIC_NAMES.values(), "TP", "FP", "FN", "TN"], cohort.models
    scored_rows = np.flatnonzero(cohort.in_test if models else cohort.is_labelled)
    predictions_by_method = {
        method: model.tree_model.predict_log_odds(cohort.feature_counts[method][scored_rows]) > 0
        for method, model in models.items()
    }
    predictions_by_method |= {
        method: predictions[scored_rows] for method, predictions in cohort.rule_predictions.items()
    }
    rows = [
        [STRATA[stratum], METHODS[method], *_format_exact_cells(predictions[mask], cohort.is_case[scored_rows][mask])]
        for stratum, in_stratum in cohort.admissions.strata.items()
        for mask in [in_stratum[scored_rows]]
        for method, predictions in predictions_by_method.items()
    ]
    yield Heading(f"Exact metrics on {'the test split' if models else 'all labelled admissions'}")
    yield TableBlock(["Stratum", "Algorithm", *columns], rows, "With 95% intervals.")
    fold_rows = [
        [METHODS[method], fold_number, split, *_format_exact_cells(fold.log_odds[mask] > 0, model.is_case[mask])]
        for method, model in models.items()
        for fold_number, fold in enumerate(model.tree_model.search.folds, 1)
        for split, mask in (("Training", ~fold.is_validation), ("Validation", fold.is_validation))
    ]
    if fold_rows:
        yield CollapsibleBlock(
            "Cross-validation by fold", [TableBlock(["Model", "Fold", "Split", *columns], fold_rows)]
        )


def build_site_section(cohort: ScoredCohort) -> Section:
    """Return the section of cases.html, with the beeswarm plots and the exact metrics."""
    blocks: list[Block] = [Caveat("This page shows individual patients and exact counts. It must not leave the site.")]
    blocks += [_build_beeswarm_figure(method, model) for method, model in cohort.models.items() if model.features]
    if not cohort.models:
        blocks.append(
            Caveat("No model was fitted: fitting requires chart-review labels of enough cases and non-cases.")
        )
    return Section("Classification explanations", [*blocks, *_build_exact_metric_blocks(cohort)])
