"""The paper's three measures for every pair of sites: similarity, stability and transferability."""

from dataclasses import dataclass
from functools import cached_property

from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.similarity import build_match_records, build_similarity_records
from omop_topics.analyses.topics.coordinator.size_correlation import (
    build_multiple_stability_record,
    build_stability_records,
)
from omop_topics.analyses.topics.coordinator.topic_ranking import build_ranking_records
from omop_topics.analyses.topics.coordinator.transferability_levels import build_transferability_records


@dataclass(frozen=True, eq=False)
class Consistency:
    """Lazily computed statistics of one group. Each record is a row of an output table."""

    aggregates: GroupAggregates

    @property
    def sites(self) -> list[str]:
        return self.aggregates.models.sites

    @cached_property
    def similarity(self) -> list[Record]:
        return list(build_similarity_records(self.aggregates))

    @cached_property
    def matches(self) -> dict[tuple[str, str], list[Record]]:
        return build_match_records(self.aggregates)

    @cached_property
    def stability(self) -> list[Record]:
        return [record for site in self.sites for record in build_stability_records(self.aggregates, site)]

    @cached_property
    def multiple_stability(self) -> list[Record]:
        sites = self.sites if len(self.sites) > 1 else []
        return [build_multiple_stability_record(self.aggregates, site, self.stability) for site in sites]

    @cached_property
    def transferability(self) -> list[Record]:
        return list(build_transferability_records(self.aggregates))

    @cached_property
    def ranking(self) -> list[Record]:
        return [record for model in self.aggregates.models for record in build_ranking_records(self.aggregates, model)]
