"""The site-wide properties of the data that determine a person's timeline, and the evidence for them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS
from omop_topics.analyses.orders.shared.settings import SiteSettings
from omop_topics.analyses.orders.site.timestamp_quality import TimestampEvidence, TimestampProfile

ADMISSION = "admission"
EVENT_KINDS = (*ORDER_KINDS, "diagnosis")
type DiagnosisLevel = Literal["source", "standard"]


@dataclass(frozen=True)
class Conventions:
    diagnosis_level: DiagnosisLevel
    whole_days: bool
    profiles: Mapping[str, TimestampProfile]
    """By event kind, and for ADMISSION."""
    copied_types: Mapping[str, frozenset[int]]
    """By event kind: the record types that have the admission's timestamp."""

    @classmethod
    def from_settings(cls, declared: SiteSettings) -> Conventions:
        """Return the conventions that site.toml declares, which apply under differential privacy."""
        constant_types, copied_types = (
            {kind: frozenset(types_by_kind.get(kind, ())) for kind in (*EVENT_KINDS, ADMISSION)}
            for types_by_kind in declared.model_dump(include={"constant_time_types", "copied_time_types"}).values()
        )
        midnight_types = frozenset[int]() if declared.midnight_is_valid else None
        profiles = {kind: TimestampProfile(midnight_types, types) for kind, types in constant_types.items()}
        return cls(declared.diagnosis_level, declared.whole_days, profiles, copied_types)


def select_diagnosis_level(coverage: Counter[DiagnosisLevel]) -> DiagnosisLevel:
    """Return source codes, as in the paper, unless standard concepts cover over twice as many admissions."""
    return "source" if 2 * coverage["source"] >= coverage["standard"] else "standard"


@dataclass(frozen=True)
class ConventionEvidence:
    """Counts that add up over partitions."""

    diagnosis_coverage: Counter[DiagnosisLevel]
    """The number of admissions with a diagnosis at each level."""
    timestamps: Mapping[str, TimestampEvidence]
    """By event kind, and for ADMISSION."""

    def __add__(self, other: ConventionEvidence) -> ConventionEvidence:
        timestamps = {kind: evidence + other.timestamps[kind] for kind, evidence in self.timestamps.items()}
        return ConventionEvidence(self.diagnosis_coverage + other.diagnosis_coverage, timestamps)

    def count_timed_rows(self, profiles: Mapping[str, TimestampProfile]) -> dict[str, tuple[int, int]]:
        """Return, for ADMISSION and each order kind, the number of rows with a reliable time of day, and the total."""
        return {kind: self.timestamps[kind].count_timed_rows(profiles[kind]) for kind in (ADMISSION, *ORDER_KINDS)}

    def compute_timed_fraction(self, profiles: Mapping[str, TimestampProfile]) -> float:
        """Return the fraction of admissions or of orders with a reliable time of day, whichever is lower."""
        admission_counts, *order_counts = self.count_timed_rows(profiles).values()
        counts = admission_counts, map(sum, zip(*order_counts, strict=True))
        return min(timed / total if total else 1.0 for timed, total in counts)

    def infer_conventions(self, force_whole_days: bool = False) -> Conventions:
        profiles = {kind: self.timestamps[kind].infer_profile() for kind in EVENT_KINDS}
        profiles[ADMISSION] = self.timestamps[ADMISSION].infer_profile(min_midnight_fraction=0.05)
        return Conventions(
            select_diagnosis_level(self.diagnosis_coverage),
            force_whole_days or self.compute_timed_fraction(profiles) < 0.5,
            profiles,
            {
                kind: self.timestamps[kind].detect_copied_types(profiles[kind], kind == "diagnosis")
                for kind in EVENT_KINDS
            },
        )
