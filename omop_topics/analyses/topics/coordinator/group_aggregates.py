"""The sites' released aggregates for one group, indexed for the coordinator's statistics."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from omop_topics.analyses.topics.coordinator.null_similarity import compute_null_cosines
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import AlignedModels
from omop_topics.analyses.topics.shared.names import TopicKey
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIGNAL_TO_NOISE
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.exchange.bins import compute_midpoints, get_float_column
from omop_topics.exchange.tables import TERM_TOTAL, PeopleCounts, Table, TermCounts
from omop_topics.lda.counts import Float64Array
from omop_topics.lda.matching import TopicMatch, cosine_matrix, match_cosines

type Record = dict[str, Any]
MOSTLY_NOISE = "mostly_noise"
"""The status of a value that noise alone could have produced."""


def _mask_noise(rows: pa.Table) -> pa.Table:
    """Return `rows` with `people` renamed to `noisy_people`, and a copy `people` that is NaN where mostly noise."""
    person_counts = get_float_column(rows, "people")
    is_clear = person_counts >= MIN_SIGNAL_TO_NOISE * get_float_column(rows, "people_noise_sd")
    return rows.rename_columns({"people": "noisy_people"}).append_column(
        "people", pa.array(np.where(is_clear, person_counts, np.nan))
    )


def has_format_1_result(context: CoordinatorContext[Settings]) -> bool:
    return any(result.manifest.format_version == 1 for result in context.results[1].values())


class TermPersonCounts(NamedTuple):
    terms: list[str]
    person_counts: Float64Array
    """Shape (sites, terms), with NaN for a suppressed count."""


@dataclass(frozen=True, eq=False)
class GroupAggregates:
    context: CoordinatorContext[Settings]
    group: str
    models: AlignedModels
    """Each site's model from round 1, and the network model from the last request."""
    default_names: Mapping[TopicKey, str]
    custom_names: Mapping[TopicKey, str]
    term_names: Mapping[str, str]
    _matches: dict[tuple[str, str], TopicMatch] = field(default_factory=dict, init=False)

    @property
    def is_private(self) -> bool:
        return self.context.study.is_private

    @cached_property
    def is_format_1(self) -> bool:
        return has_format_1_result(self.context)

    def get_rows(self, table: Table, round_number: int = 1) -> pa.Table:
        """Return this group's rows of `table`, or of its noisy equivalent under differential privacy.

        A table of counts has a column `people`: the bin midpoints, or the noisy counts that are clear of the noise.
        """
        source = tables.NOISY_EQUIVALENTS.get(table, table) if self.is_private else table
        rows = self.context.concat_site_tables(source, round_number).filter(pc.field("group") == self.group)
        if not isinstance(table, PeopleCounts | TermCounts):
            return rows
        return rows.append_column("people", pa.array(compute_midpoints(rows))) if source is table else _mask_noise(rows)

    def get_records(self, table: Table, round_number: int = 1) -> list[Record]:
        """Return the result of `get_rows` as dictionaries, with NaN for null."""
        return [
            {column: np.nan if value is None else value for column, value in row.items()}
            for row in self.get_rows(table, round_number).to_pylist()
        ]

    def get_records_by_site(self, table: Table, round_number: int = 1) -> dict[str, Record]:
        return {row["site"]: row for row in self.get_records(table, round_number)}

    @cached_property
    def names(self) -> dict[TopicKey, str]:
        return {**self.default_names, **self.custom_names}

    def format_topic_label(self, model: str, row: int) -> str:
        """Return the 1-based number and the name of the topic in `row` of `model`."""
        topic = int(self.models[model].topics[row])
        return f"{topic + 1}. {self.names[self.group, model, topic]}"

    def get_term_name(self, term: str) -> str:
        return self.term_names.get(term, term)

    @cached_property
    def group_sizes(self) -> dict[str, float]:
        """The group's size at each site that fitted a model to it."""
        return {site: row["people"] for site, row in self.get_records_by_site(tables.GROUP_SIZE).items()}

    @cached_property
    def unresolved_fits(self) -> dict[str, Record]:
        """Under differential privacy, the NOISY_FIT row of each site that is too small for its k."""
        fits = self.get_records_by_site(tables.FIT) if self.is_private else {}
        return {site: fit for site, fit in fits.items() if site not in self.models}

    @cached_property
    def term_person_counts(self) -> dict[str, TermPersonCounts]:
        """By level, with rows in the order of `group_sizes`."""
        return self._pivot_terms("people")

    @cached_property
    def term_noise_sds(self) -> dict[str, Float64Array]:
        """The noise SDs of `term_person_counts`, under differential privacy."""
        return {level: noise_sds for level, (_, noise_sds) in self._pivot_terms("people_noise_sd").items()}

    def _pivot_terms(self, column: str) -> dict[str, TermPersonCounts]:
        settings = self.context.settings
        counts_by_level: dict[str, TermPersonCounts] = {}
        all_rows = self.get_rows(tables.TERM_PEOPLE).filter(
            pc.field("site").isin(pa.array(self.group_sizes, pa.string()))
        )
        for level in (settings.terms, *settings.code_levels):
            rows = all_rows.filter(pc.field("level") == level)
            terms = pc.unique(rows["term"]).sort()
            person_counts = np.full((len(self.group_sizes), len(terms)), np.nan)
            site_indices = pc.index_in(rows["site"], pa.array(self.group_sizes, pa.string())).to_numpy()
            person_counts[site_indices, pc.index_in(rows["term"], terms).to_numpy()] = get_float_column(rows, column)
            counts_by_level[level] = TermPersonCounts(terms.to_pylist(), person_counts)
        return counts_by_level

    @cached_property
    def term_rates(self) -> dict[str, dict[str, Float64Array]]:
        """By level, then by site."""
        return {
            level: {
                site: np.minimum(row / size, 1)
                for (site, size), row in zip(self.group_sizes.items(), person_counts, strict=True)
            }
            for level, (_, person_counts) in self.term_person_counts.items()
        }

    @cached_property
    def sample_sizes(self) -> dict[str, float]:
        """By site, the number of people to whom it applied the models."""
        return {site: row["people"] for site, row in self.sample_size_records.items()}

    @cached_property
    def sample_size_records(self) -> dict[str, Record]:
        round_numbers = range(2, self.context.next_round)
        return {
            row["site"]: row
            for round_number in round_numbers
            for row in self.get_records(tables.SAMPLE_SIZE, round_number)
        }

    @cached_property
    def _topic_person_counts(self) -> dict[tuple[str, str], Float64Array]:
        person_counts: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for round_number in range(2, self.context.next_round):
            rows = self.get_rows(tables.ASSIGNED, round_number).select(["site", "model", "topic", "people"])
            for site, model, topic, count in zip(*rows.to_pydict().values(), strict=True):
                person_counts[site, model][topic] = count
        return {
            (site, model): np.array(
                [counts_by_topic.get(topic, np.nan) for topic in self.models[model].topics.tolist()]
            )
            for (site, model), counts_by_topic in person_counts.items()
            if model in self.models
        }

    def was_applied(self, population: str, model: str) -> bool:
        return (population, model) in self._topic_person_counts

    def get_person_counts(self, population: str, model: str) -> Float64Array:
        """Return the last released person count of each topic of `model` at site `population`; NaN if unknown."""
        counts = self._topic_person_counts.get((population, model))
        return np.full(len(self.models[model].topics), np.nan) if counts is None else counts

    def get_rates(self, population: str, model: str) -> Float64Array:
        return np.minimum(self.get_person_counts(population, model) / self.sample_sizes.get(population, np.nan), 1)

    @cached_property
    def _topic_noise_sds(self) -> dict[tuple[str, str], float]:
        return {
            (row["site"], row["model"]): row["people_noise_sd_max"]
            for round_number in range(2, self.context.next_round)
            if self.is_private
            for row in self.get_rows(tables.ASSIGNED, round_number)
            .group_by(["site", "model"])
            .aggregate([("people_noise_sd", "max")])
            .to_pylist()
        }

    def get_noise_sd(self, population: str, model: str) -> float:
        """Return the noise SD of `get_person_counts`, which is 0 under thresholds."""
        return self._topic_noise_sds.get((population, model), 0.0)

    @cached_property
    def _seed_statistics(self) -> dict[tuple[str, str], Record]:
        return {(row["site"], row["model"]): row for row in self.get_records(tables.SEED_SPREAD, 2)}

    def get_seed_sd(self, site: str, model: str, column: str) -> float:
        """Return `column` of the SEED_SPREAD row that compares the model of `site` with `model`; NaN if none."""
        return float(self._seed_statistics.get((site, model), {}).get(column, np.nan))

    def is_averaged(self, a: str, b: str) -> bool:
        """Return whether a pair of sites enters means over pairs. A small site's noise would dominate them."""
        return not self.is_private or (a in self.models and b in self.models) or len(self.models.sites) < 2

    @cached_property
    def cell_noise_sds(self) -> dict[str, Float64Array]:
        """By model, the approximate noise SD of each term's cells: for the network's, of the sum of the sites'."""
        noise_sds = {name: np.zeros(len(self.models.terms)) for name in self.models}
        rows = self.get_rows(tables.NOISY_MODEL).filter(pc.field("topic") == TERM_TOTAL)
        terms = pa.array(self.models.terms, pa.string())
        for site in self.models.sites:
            site_rows = rows.filter(pc.equal(rows["site"], site))
            term_indices = pc.index_in(site_rows["term"], terms).to_numpy()
            noise_sds[site][term_indices] = np.nan_to_num(get_float_column(site_rows, "count_noise_sd"))
        return noise_sds | {NETWORK: np.sqrt(np.sum(np.square(list(noise_sds.values())), axis=0))}

    def get_clear_counts(self, model: str, counts: Float64Array) -> Float64Array:
        """Return `counts`, one topic of `model`, with 0 in each cell that is mostly noise."""
        return np.where(counts >= MIN_SIGNAL_TO_NOISE * self.cell_noise_sds[model], counts, 0)

    @cached_property
    def topic_slices(self) -> dict[str, slice]:
        """Each model's index range in `all_cosines`. The network model is last."""
        names = sorted(self.models, key=lambda name: name == NETWORK)
        ends = np.cumsum([len(self.models[name].topics) for name in names]).tolist()
        return {name: slice(end - len(self.models[name].topics), end) for name, end in zip(names, ends, strict=True)}

    @cached_property
    def all_cosines(self) -> Float64Array:
        stacked = sparse.vstack([self.models[name].counts for name in self.topic_slices], format="csr")
        return cosine_matrix(stacked, stacked)

    @cached_property
    def null_cosines(self) -> Float64Array:
        """The expected values of the sites' `all_cosines`, if each pair of topics were estimates of the same topic."""
        return compute_null_cosines(self.models, self.cell_noise_sds, np.ones(len(self.models.terms)))

    def get_cosines(self, a: str, b: str) -> Float64Array:
        return self.all_cosines[self.topic_slices[a], self.topic_slices[b]]

    def match_models(self, a: str, b: str) -> TopicMatch:
        if (a, b) not in self._matches:
            self._matches[a, b] = match_cosines(self.get_cosines(a, b))
        return self._matches[a, b]
