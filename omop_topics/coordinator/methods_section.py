"""The report's last section: methods that could go into a paper, the study's settings, and references."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omop_topics.common.text_formatting import format_count, format_list
from omop_topics.common.version import __version__
from omop_topics.coordinator.site_summary import SiteSummary
from omop_topics.privacy.budget import compute_weights
from omop_topics.reporting.blocks import Block, CollapsibleBlock, Heading, Section, TableBlock, Text
from omop_topics.study.study_file import Study

_CDM_CITATION = (
    "Hripcsak G, Duke JD, Shah NH, et al. Observational Health Data Sciences and Informatics (OHDSI): opportunities "
    "for observational researchers. Stud Health Technol Inform. 2015;216:574-578."
)
_PRIVACY_CITATIONS = (
    "Bun M, Steinke T. Concentrated differential privacy: simplifications, extensions, and lower bounds. "
    "Theory of Cryptography Conference. 2016:635-658.",
    "Canonne CL, Kamath G, Steinke T. The discrete Gaussian for differential privacy. Advances in Neural "
    "Information Processing Systems. 2020;33:15676-15688.",
)
_MAX_SETTING_LENGTH = 300


def _describe_period(study: Study) -> str:
    start, end = study.settings.cohort.start, study.settings.cohort.end
    if not (start or end):
        return "The study period was not restricted, so each site used all its records."
    return f"The study period ran from {start or "each site's first record"} to {end or "each site's last record"}."


def _describe_design(study: Study, summary: SiteSummary) -> str:
    steps = list(dict.fromkeys(summary.attrition.sort_by("step")["reason"].to_pylist()))[1:]
    cohort = (
        f"The cohort was selected in these steps: {'; '.join(step[:1].lower() + step[1:] for step in steps)}."
        if steps
        else "The cohort was everyone in each database."
    )
    return (
        f"This federated study used the records of {format_count(len(summary.sites), 'site')} "
        f"({format_list(summary.sites['site'].to_pylist())}) in the OMOP Common Data Model [1]. Each site analysed its "
        f"own records with omop-topics, and sent only aggregate results, in "
        f"{format_count(study.round_count, 'round')}. {cohort} {_describe_period(study)} Results were pooled with "
        f"omop-topics {__version__}, with the random seed {study.settings.seed}."
    )


def _describe_privacy(study: Study, summary: SiteSummary) -> str:
    min_cell_count = min(summary.sites["min_cell_count"].to_pylist())
    if not summary.is_private:
        return (
            f"Counts below a site's minimum ({min_cell_count} people or more) were suppressed, others were released "
            "as bins, and statistics were rounded. This disclosure control gives no formal guarantee of privacy."
        )
    mu, epsilon, delta = (max(summary.sites[name].to_pylist()) for name in ("mu", "epsilon", "delta"))
    fractions = [f"{name} {weight:.0%}" for name, weight in compute_weights(study.specs).items()]
    return (
        "All that a site released was computed from sums in which each person's contribution was bounded, with "
        "discrete Gaussian noise drawn by OpenDP [3]. Over all rounds, each site's results satisfy zero-concentrated "
        f"differential privacy [2] for adding or removing one person, with \N{GREEK SMALL LETTER RHO} = μ²/2 and μ at "
        f"most {mu:g}, which implies ε = {epsilon:g} at δ = 1 in {1 / delta:,.0f}. The budget was divided in μ² as "
        f"follows: {', '.join(fractions)}. "
        f"Noisy counts below a site's minimum ({min_cell_count} or more) were suppressed."
    )


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value not in (None, [], {}):
            text = json.dumps(value, ensure_ascii=False)
            yield [prefix + key, text if len(text) <= _MAX_SETTING_LENGTH else f"{text[:_MAX_SETTING_LENGTH]}…"]


def build_methods_section(study: Study, summary: SiteSummary, analysis_sections: Mapping[str, Section]) -> Section:
    """`analysis_sections` holds the section of each analysis that ran, by name."""
    references: list[str] = [_CDM_CITATION, *(_PRIVACY_CITATIONS if summary.is_private else ())]
    blocks: list[Block] = [Heading("Design"), Text(_describe_design(study, summary))]
    blocks += [Heading("Privacy"), Text(_describe_privacy(study, summary))]
    for name, section in analysis_sections.items():
        references.append(study.specs[name].citation)
        paragraphs: Sequence[str] = [f"This analysis was adapted from [{len(references)}].", *section.methods]
        blocks += [Heading(section.title), Text(" ".join(paragraphs[:2])), *map(Text, paragraphs[2:])]
    values = study.settings.model_dump(mode="json")
    values |= {name: study.analyses[name].model_dump(mode="json") for name in analysis_sections}
    caption = "Every effective setting, defaults included. A file is shown by the SHA-256 of its content."
    settings_table = TableBlock(["Setting", "Value"], list(_flatten_settings(values)), caption)
    blocks += [
        Heading("Settings"),
        CollapsibleBlock(f"Every setting of study {study.fingerprint[:12]}", [settings_table]),
    ]
    blocks += [Heading("References"), *(Text(f"[{number}] {text}") for number, text in enumerate(references, 1))]
    return Section("Methods", blocks)
