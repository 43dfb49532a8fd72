"""The report's tables for one site, or for the network."""

from collections.abc import Iterable

from omop_topics.analyses.cases.coordinator.output_tables import get_class_counts
from omop_topics.analyses.cases.coordinator.released_tables import ReleasedStatistics
from omop_topics.analyses.cases.shared import tables
from omop_topics.analyses.cases.shared.bounds import (
    METRIC_NAMES,
    Matrix,
    Proportion,
    compute_agreement,
    compute_kappa,
    compute_metrics,
    compute_uncoded_prevalence,
)
from omop_topics.analyses.cases.shared.tables import LABELLED, METHODS, STRATA, TEST, TREE_MODELS
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import RELEASED
from omop_topics.reporting.blocks import Block, Card, CollapsibleBlock, FormattedNumber, Row, TableBlock

AGREEMENT_COLUMNS = ["By notes", "By codes", "Agreement", "Coded, among noted", "Noted, among coded", "Kappa"]
MAX_CARD_FEATURES = 12


def _build_cell(proportion: Proportion, text: str) -> FormattedNumber:
    """Return a cell that shows `text`. It has no interval if `text` is a placeholder such as "suppressed"."""
    has_interval = proportion.value is not None or text[0].isdigit()
    return FormattedNumber(text, proportion.value, proportion.interval if has_interval else None)


def _build_percent_cell(proportion: Proportion) -> FormattedNumber:
    return _build_cell(proportion, proportion.format_percent())


def format_metric_cells(matrix: Matrix) -> list[FormattedNumber]:
    return [
        _build_cell(proportion, proportion.format_with_interval()) for proportion in compute_metrics(matrix).values()
    ]


def format_agreement_cells(matrix: Matrix, has_codes: bool = True) -> list[FormattedNumber | None]:
    """Return the cells for AGREEMENT_COLUMNS. Without codes, only the prevalence by notes is defined."""
    if not has_codes:
        return [_build_percent_cell(compute_uncoded_prevalence(matrix)), *[None] * (len(AGREEMENT_COLUMNS) - 1)]
    kappa = compute_kappa(matrix)
    return [
        *map(_build_percent_cell, compute_agreement(matrix).values()),
        None if kappa is None else FormattedNumber(f"{kappa:.2f}", kappa),
    ]


def _build_overall_table(statistics: ReleasedStatistics, site: str) -> TableBlock:
    rows = [
        [METHODS[method], "Test split" if scored_on == TEST else "All labelled", *format_metric_cells(matrix)]
        for scored_on in (TEST, LABELLED)
        for method in statistics.algorithms
        if (matrix := statistics.get_algorithm_matrix(site, method, scored_on))
    ]
    return TableBlock(
        ["Algorithm", "Scored on", *METRIC_NAMES.values()], rows, "Against chart review; 95% intervals in brackets."
    )


def _build_stratum_table(statistics: ReleasedStatistics, site: str, scored_on: str) -> TableBlock:
    rows = [
        [name, METHODS[method], *format_metric_cells(matrix)]
        for stratum, name in STRATA.items()
        for method in statistics.algorithms
        if (matrix := statistics.get_algorithm_matrix(site, method, scored_on, stratum))
    ]
    return TableBlock(["Stratum", "Algorithm", *METRIC_NAMES.values()], rows)


def _build_cohort_table(statistics: ReleasedStatistics, site: str) -> TableBlock:
    rows: list[list[FormattedNumber | str | None]] = [
        [
            name,
            class_counts[0].format_bounds(),
            class_counts[1].format_bounds(),
            _build_percent_cell(class_counts[0].create_proportion(class_counts[1])),
        ]
        for stratum, name in STRATA.items()
        if (class_counts := get_class_counts(statistics, site, stratum))
    ]
    if site != NETWORK and not statistics.context.study.is_private:
        ages = {
            row["label"]: "{median:.0f} ({lower_quartile:.0f}\N{EN DASH}{upper_quartile:.0f})".format(**row)
            for row in statistics.get_model_rows(tables.AGES, site)
            if row["status"] == RELEASED
        }
        rows.append(["Median age (quartiles)", ages.get("case"), ages.get("non_case"), None])
    return TableBlock(["Stratum", "Cases", "Non-cases", "Prevalence"], rows)


def _build_fold_table(statistics: ReleasedStatistics, site: str) -> TableBlock:
    rows = [
        [METHODS[method], fold, *format_metric_cells(matrix)]
        for (method, fold), matrix in statistics.get_fold_matrices(site).items()
    ]
    tuning_sentences = []
    for row in statistics.get_model_rows(tables.TUNING, site):
        tuning_sentences.append(f"{METHODS[row['method']]}: {row['trees']:.0f} trees of depth {row['depth']:.0f}.")
        if row["validation_auc"] is not None:
            tuning_sentences.append(
                f"Mean AUC {row['training_auc']:.2f} in training, {row['validation_auc']:.2f} in validation."
            )
    caption = " ".join(["Models on all features, each scored on its validation fold.", *tuning_sentences])
    return TableBlock(["Model", "Fold", *METRIC_NAMES.values()], rows, caption)


def _build_feature_cards(statistics: ReleasedStatistics, site: str) -> Iterable[Card]:
    for method in TREE_MODELS:
        features = [feature for feature in statistics.site_models[site].features if feature.method == method][
            :MAX_CARD_FEATURES
        ]
        lines = [
            (
                feature.name + " (negative)" * (feature.mean_shap_present < 0),
                feature.mean_abs_shap,
                f"{feature.mean_abs_shap:.2f}",
            )
            for feature in features
        ]
        if lines:
            yield Card(METHODS[method], lines, "Stable features, by mean absolute SHAP value")


def build_site_panel(statistics: ReleasedStatistics, site: str) -> list[Block]:
    """Return the panel of `site`, which is NETWORK or a site with labels."""
    table_blocks = {
        "The labelled cohort": _build_cohort_table(statistics, site),
        "By stratum, on the test split": _build_stratum_table(statistics, site, TEST),
        "By stratum, fixed rules on all labelled admissions": _build_stratum_table(statistics, site, LABELLED),
    }
    blocks: list[Block] = [_build_overall_table(statistics, site)]
    if site != NETWORK and not statistics.context.study.is_private:
        table_blocks["Cross-validation by fold"] = _build_fold_table(statistics, site)
        blocks.append(Row(list(_build_feature_cards(statistics, site))))
    return blocks + [CollapsibleBlock(label, [table]) for label, table in table_blocks.items() if table.rows]
