"""The report's section on the cases analysis."""

from collections.abc import Iterator

from omop_topics.analyses.cases.coordinator.analysis import CasesResults
from omop_topics.analyses.cases.coordinator.released_tables import ReleasedStatistics
from omop_topics.analyses.cases.report import charts, panels
from omop_topics.analyses.cases.report.external_validation import (
    build_external_validation_blocks,
    summarize_external_validation,
)
from omop_topics.analyses.cases.report.methods import TERM_DEFINITIONS, TREE_MODEL_DEFINITIONS, describe_methods
from omop_topics.analyses.cases.shared import case_definitions
from omop_topics.analyses.cases.shared.bounds import METRIC_NAMES, Matrix, compute_agreement, compute_metrics
from omop_topics.analyses.cases.shared.noisy_bounds import MAX_INTERVAL_WIDTH
from omop_topics.analyses.cases.shared.tables import (
    ALL,
    CONCEPT_SEARCH,
    DOCUMENT_CONCEPT_MODEL,
    ICD,
    LABELLED,
    LOGISTIC_MODEL,
    METHODS,
    PORTABLE_METHODS,
    STRATA,
    TEST,
)
from omop_topics.common.settings_types import NETWORK
from omop_topics.common.text_formatting import format_count
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    Definitions,
    Figure,
    Heading,
    PanelSelector,
    Section,
    TableBlock,
    Text,
)

MAX_FEATURE_BARS = 12
MAX_DOCUMENT_BARS = 15
_PREVALENCE_TITLE = "Fraction of adults with an admission"
_THRESHOLDS_INTRODUCTION = (
    "The analysis uses one completed admission per adult. Sites release counts in bins of ten, so each "
    "estimate is computed at the bin midpoints, and its interval covers both sampling and binning error. A "
    "range outside brackets, such as 92\N{EN DASH}100%, gives the bounds of a statistic that depends on a "
    "suppressed count, without sampling error. The range in brackets is always the 95% interval."
)
_NOISE_INTRODUCTION = (
    "The analysis uses one completed admission with notes per adult. Sites add noise to every count, and the 95% "
    "intervals in brackets cover both that noise and sampling error. An estimate whose interval is wider than "
    f"{100 * MAX_INTERVAL_WIDTH:.0f} points is shown as too noisy. The XGBoost models, their SHAP values and folds, "
    "and the quartiles of age are only in each site's local report (`omop-topics site report`)."
)


def build_section(results: CasesResults) -> Section:
    """Return the report's section for `results`."""
    statistics = results.statistics
    caveats = [
        Caveat(f"{', '.join(sites)} {statistics.notice_messages[code]}.") for code, sites in statistics.notices.items()
    ]
    blocks = [
        Definitions(TERM_DEFINITIONS | ({} if statistics.context.study.is_private else TREE_MODEL_DEFINITIONS)),
        Text(_NOISE_INTRODUCTION if statistics.context.study.is_private else _THRESHOLDS_INTRODUCTION),
        *caveats,
        *_build_algorithm_blocks(results),
        *_build_feature_blocks(results),
        *build_external_validation_blocks(results),
        *_build_agreement_blocks(statistics),
        *_build_document_blocks(results),
    ]
    title = f"Finding {results.settings.condition} in clinical notes"
    return Section(
        title,
        blocks,
        list(_build_summary(results)),
        summary_figure=_build_summary_figure(statistics),
        short_title="Cases",
        methods=describe_methods(results.settings, statistics.context.study.is_private),
    )


def _build_summary_figure(statistics: ReleasedStatistics) -> Figure | None:
    """Return the pooled accuracy of the fixed rules or, without labels, the pooled prevalence that each finds."""
    matrices = {
        source: matrix
        for source, method in (("Notes", CONCEPT_SEARCH), ("Codes", ICD))
        if (matrix := statistics.get_algorithm_matrix(NETWORK, method, LABELLED))
    }
    proportions = {
        (METRIC_NAMES[name], source): proportion
        for source, matrix in matrices.items()
        for name, proportion in compute_metrics(matrix).items()
    }
    title = "Against chart review"
    if not proportions and (matrix := statistics.get_agreement_matrix(NETWORK)):
        agreement, title = compute_agreement(matrix), _PREVALENCE_TITLE
        proportions = {
            ("Prevalence", source): agreement[f"prevalence_by_{source.lower()}"] for source in ("Notes", "Codes")
        }
    if not proportions:
        return None
    rows = [
        {"label": label, "source": source, **charts.get_point_fields(proportion)}
        for (label, source), proportion in proportions.items()
    ]
    chart = charts.build_source_chart(rows, list(dict.fromkeys(label for label, _ in proportions)), title, 380)
    caption = "A search of the notes and the diagnosis codes, over all sites, with 95% intervals."
    return Figure("case_summary", chart, caption)


def _format_accuracy(matrix: Matrix, missing_text: str) -> str:
    def format_metric(name: str) -> str:
        percent = compute_metrics(matrix)[name].format_percent(placeholder="")
        return f"of {percent}" if percent else f"that is {missing_text}"

    return f"a sensitivity {format_metric('sensitivity')} and a PPV {format_metric('ppv')}"


def _format_headline(statistics: ReleasedStatistics, condition: str) -> Iterator[str]:
    """Yield the sensitivities of both fixed rules in words that need no definition, if both were estimated."""
    matrices = [statistics.get_algorithm_matrix(NETWORK, method, LABELLED) for method in (CONCEPT_SEARCH, ICD)]
    by_notes, by_codes = (compute_metrics(matrix)["sensitivity"].value if matrix else None for matrix in matrices)
    if by_notes is not None and by_codes is not None:
        yield (
            f"Of the people who had {condition} by chart review, a search of the notes found {by_notes:.0%}, and "
            f"diagnosis codes found {by_codes:.0%}."
        )


def _build_summary(results: CasesResults) -> Iterator[str]:
    statistics = results.statistics
    condition, is_private = results.settings.condition, statistics.context.study.is_private
    missing_text = "too noisy to report" if is_private else "suppressed"
    yield from _format_headline(statistics, condition)
    if search_matrix := statistics.get_algorithm_matrix(NETWORK, CONCEPT_SEARCH, LABELLED):
        icd_matrix = statistics.get_algorithm_matrix(NETWORK, ICD, LABELLED)
        sites = format_count(len(statistics.site_models), "site")
        icd_clause = f"; the ICD rule had {_format_accuracy(icd_matrix, missing_text)}" if icd_matrix else ""
        accuracy = _format_accuracy(search_matrix, missing_text)
        yield f"Against chart review at {sites}, searching notes for {condition} had {accuracy}{icd_clause}."
    elif statistics.site_models or "few_labels" in statistics.notices:
        yield f"No site scored the fixed rules for {condition} against enough labels in the last round."
    else:
        yield f"No site had chart-review labels, so no definition of {condition} was validated."
    model = LOGISTIC_MODEL if is_private else DOCUMENT_CONCEPT_MODEL
    if model_matrix := statistics.get_algorithm_matrix(NETWORK, model, TEST):
        accuracy = _format_accuracy(model_matrix, missing_text)
        yield f"On their test splits, the sites' own {METHODS[model].lower()}s had {accuracy}."
    yield from summarize_external_validation(statistics)
    if matrix := statistics.get_agreement_matrix(NETWORK):
        proportions = compute_agreement(matrix)
        by_notes, by_codes = (
            proportions[f"prevalence_by_{source}"].format_percent(
                "an unclear fraction" if is_private else "a suppressed fraction"
            )
            for source in ("notes", "codes")
        )
        yield f"Notes show {condition} in {by_notes} of admissions, and codes in {by_codes}."


def _build_algorithm_blocks(results: CasesResults) -> Iterator[Block]:
    statistics = results.statistics
    if not statistics.site_models:
        return
    yield Heading("The algorithms against chart review")
    scored_on = TEST if statistics.get_algorithm_matrix(NETWORK, CONCEPT_SEARCH, TEST) else LABELLED
    rows = [
        {
            "method": METHODS[method],
            "metric": METRIC_NAMES[name],
            "pooled": site == NETWORK,
            **charts.get_point_fields(proportion),
        }
        for site in [*statistics.site_models, NETWORK]
        for method in statistics.algorithms
        if (matrix := statistics.get_algorithm_matrix(site, method, TEST if method in PORTABLE_METHODS else scored_on))
        for name, proportion in compute_metrics(matrix).items()
    ]
    population = "the held-out test splits" if scored_on == TEST else "all labelled admissions"
    omitted_metric = "depends on a suppressed count"
    if statistics.context.study.is_private:
        population += " for the fixed rules and over the test splits for the sites' own models"
        omitted_metric = "is too noisy"
    yield Figure(
        "case_algorithms",
        charts.build_algorithm_chart(rows, list(dict.fromkeys(str(row["method"]) for row in rows))),
        f"Pooled over {population}, with 95% intervals. Each grey mark is a site. A metric that "
        f"{omitted_metric} has no dot or mark.",
    )
    if circular_sites := results.circular_label_sites:
        yield Caveat(
            f"At {', '.join(circular_sites)} the ICD rule agrees with nearly every label. If the labels were made from "
            "diagnosis codes, the comparison with codes is circular."
        )
    sites = [NETWORK, *statistics.site_models] if len(statistics.site_models) > 1 else list(statistics.site_models)
    yield PanelSelector("Site", {site: panels.build_site_panel(statistics, site) for site in sites})


def _build_feature_blocks(results: CasesResults) -> Iterator[Block]:
    statistics = results.statistics
    names = statistics.feature_names
    if any(results.pooled_features.values()):
        yield Heading("Feature importance")
    for method, features in results.pooled_features.items():
        rows = [
            {"name": f"{names[term]} ({stable_site_count}/{model_site_count})", "value": mean_abs_shap}
            for term, mean_abs_shap, stable_site_count, model_site_count in features[:MAX_FEATURE_BARS]
        ]
        if rows:
            yield Figure(
                f"case_features_{method}",
                charts.build_bar_chart(rows, "Mean absolute SHAP value (log odds)", ".1f"),
                f"{METHODS[method]}: the top stable features, averaged over sites. In brackets, the sites at "
                "which each was stable; elsewhere it counts as 0.",
            )


def _build_agreement_blocks(statistics: ReleasedStatistics) -> Iterator[Block]:
    matrices = {
        site: matrix
        for site in [*statistics.context.sites, NETWORK]
        if (matrix := statistics.get_agreement_matrix(site))
    }
    if len(matrices) == 2:
        matrices.pop(NETWORK, None)
    yield Heading("Notes against codes")
    yield Text(
        "This comparison covers every adult with an admission, labelled or not. A low coded fraction among those "
        "whose notes mention the condition suggests undercoding, but without labels it cannot be distinguished from "
        "false positives in the notes."
    )
    rows = [
        {
            "label": site,
            "source": source,
            **charts.get_point_fields(compute_agreement(matrix)[f"prevalence_by_{source.lower()}"]),
        }
        for site, matrix in matrices.items()
        for source in ("Notes", "Codes")[: 1 + statistics.has_codes(site)]
    ]
    caption = "Prevalence by the concept search and by the ICD rule, with 95% intervals."
    yield Figure("case_prevalence", charts.build_source_chart(rows, list(matrices), _PREVALENCE_TITLE), caption)
    site_rows = [
        [site, *panels.format_agreement_cells(matrix, statistics.has_codes(site))] for site, matrix in matrices.items()
    ]
    caption = "Coded, among noted: of the people whose notes affirm the condition, the fraction with a code for it."
    yield TableBlock(["Site", *panels.AGREEMENT_COLUMNS], site_rows, caption)
    stratum_rows = [
        [name, *panels.format_agreement_cells(matrix)]
        for stratum, name in STRATA.items()
        if stratum != ALL and (matrix := statistics.get_agreement_matrix(NETWORK, stratum))
    ]
    if stratum_rows:
        yield CollapsibleBlock(
            "By stratum, over all sites", [TableBlock(["Stratum", *panels.AGREEMENT_COLUMNS], stratum_rows)]
        )


def _build_document_blocks(results: CasesResults) -> Iterator[Block]:
    statistics = results.statistics
    documents = results.tables["case_documents"].to_pylist()
    pooled_rows = [row for row in documents if row["site"] == NETWORK and row["share"] is not None]
    model_document_types = {term.partition(case_definitions.SEPARATOR)[0] for term in statistics.feature_names}
    top_rows = sorted(pooled_rows, key=lambda row: (row["term"] not in model_document_types, -row["share"]))[
        :MAX_DOCUMENT_BARS
    ]
    rows = [
        {"name": row["name"] + " *" * (row["term"] in model_document_types), "value": row["share"]}
        for row in sorted(top_rows, key=lambda row: -row["share"])
    ]
    if rows:
        yield Heading("Document availability")
        scope = (
            "Over the sites at which each type was common enough to release."
            if statistics.context.study.is_private
            else "Over all sites. A star marks a type that a model uses."
        )
        yield Figure(
            "case_documents",
            charts.build_bar_chart(rows, "Fraction of admissions with the document type", "%"),
            f"{scope} tables/case_documents.csv has every type and site.",
        )
