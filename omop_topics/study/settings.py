"""The settings that every layer reads: site.toml, and the parts of study.toml common to all analyses."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from omop_topics.common.settings_types import (
    CaseInsensitive,
    ConceptIds,
    MinCellCount,
    ModifierMeaning,
    OneOrMany,
    Settings,
    SiteName,
    SitePath,
    resolve_settings_path,
)
from omop_topics.study.cohort_settings import CohortSettings as CohortSettings
from omop_topics.study.cohort_settings import DefinitionId
from omop_topics.vocabulary.vocabularies import validate_icd_editions, validate_shared_vocabularies

PASSWORD_VARIABLE = "OMOP_TOPICS_PASSWORD"
BASE_MEMORY_MB, MEMORY_PER_TASK_MB = 800, 600
"""What the process needs besides its tasks, and what a task on one partition needs."""
ICD_VOCABULARIES = (
    "ICD9CM",
    "ICD9Proc",
    "ICD10",
    "ICD10CM",
    "ICD10PCS",
    "ICD10CN",
    "ICD10GM",
    "CIM10",
    "KCD7",
)


class StudyPrivacy(Settings):
    mechanism: Annotated[Literal["differential", "thresholds"], CaseInsensitive] = "differential"
    mu: float = Field(1.0, ge=0.01, le=100)
    """The privacy loss of the whole study at each site, as the μ of Gaussian noise. Lower is more private."""

    @model_validator(mode="after")
    def _validate_mu(self) -> Self:
        if self.mechanism == "thresholds" and self.mu != 1:
            raise ValueError('mu has no effect with mechanism = "thresholds"; remove one of them')
        return self


class SitePrivacy(Settings):
    allow_thresholds: bool = False
    """Whether the site runs studies whose mechanism has no formal guarantee."""
    max_mu: float = Field(1.0, ge=0.01, le=1000)
    """Per study. The lower of this and the study's `mu` applies."""
    max_total_mu: float = Field(2.0, ge=0.01, le=10_000)
    """Over all studies in the ledger. Losses add in μ²."""


class StudySettings(Settings):
    """study.toml, without the analyses' own tables."""

    name: str = Field(min_length=1, max_length=200)
    seed: int = Field(1, ge=0, lt=2**32)
    sites: tuple[SiteName, ...] = Field((), max_length=500, exclude=True)
    """The sites expected to answer. The lead may change it at any time, so it is not in the fingerprint."""
    min_cell_count: MinCellCount = 6
    shared_vocabularies: Annotated[tuple[str, ...], OneOrMany, AfterValidator(validate_shared_vocabularies)] = (
        ICD_VOCABULARIES
    )
    cohort: CohortSettings = CohortSettings()
    privacy: StudyPrivacy = StudyPrivacy()
    require_annotator: bool = False
    """Whether every site finds mentions with the built-in annotator, even if it has NOTE_NLP."""

    @property
    def is_private(self) -> bool:
        """Whether the study runs under differential privacy."""
        return self.privacy.mechanism == "differential"


class AnalysisSettings(Settings):
    """Base of each analysis's table in study.toml."""

    @property
    def round_count(self) -> int:
        """The number of rounds that this analysis runs in."""
        return 2

    @property
    def built_in_definitions(self) -> Mapping[str, Settings]:
        """The package's own definitions that these settings select by name. The fingerprint covers them."""
        return {}

    def to_format_1(self) -> AnalysisSettings:
        """Return the settings with the defaults of format 1."""
        return self


class VisitConcepts(Settings):
    """A site's own visit coding. A kind that is set replaces the standard concepts for that kind."""

    inpatient: ConceptIds | None = None
    emergency: ConceptIds | None = None
    outpatient: ConceptIds | None = None
    ambulatory_surgery: ConceptIds | None = None


class SiteCohort(Settings):
    """Where this site keeps the OHDSI cohort that a study names by `definition_id`."""

    table: str = "cohort"
    """May be schema-qualified, as in "results.cohort"."""
    file: SitePath | None = None
    definition_id: int | None = Field(None, ge=0, lt=2**63)
    """The id at this site, if ATLAS assigned a different one from the study's."""
    subcohorts: dict[str, DefinitionId] = Field({})
    """The same, for sub-cohorts by name."""


class LabLimits(Settings):
    """The normal range of one test in one unit, for results that have no flag or range of their own."""

    concept_id: int = Field(gt=0, lt=2**63)
    unit: str = Field("", max_length=100)
    low: float | None = Field(None, allow_inf_nan=False)
    high: float | None = Field(None, allow_inf_nan=False)

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class NoteCoverage(Settings):
    """The notes that the site's NLP pipeline processed. A note that has a NOTE_NLP row always counts as processed."""

    notes_without_rows: Annotated[Literal["auto", "missing", "negative"], CaseInsensitive] = "auto"
    note_classes: Annotated[tuple[int, ...], OneOrMany] = ()
    inpatient: bool | None = None
    """True: only notes dated within an admission. False: only the others."""
    start: date | None = None
    end: date | None = None

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.start and self.end and self.start > self.end:
            raise ValueError("start is after end; swap them")
        return self


class AnnotatorSettings(Settings):
    """How the built-in annotator reads this site's notes."""

    language: str = "en"
    """For a note that neither declares a language nor shows one in its words."""
    rules: dict[str, SitePath] = Field({})
    """Rule files by language, which extend the built-in rules or add a language."""
    replace_note_nlp: bool = False
    """Whether studies use the annotator even though NOTE_NLP has rows."""


class ExecutionSettings(Settings):
    """Where per-person work runs."""

    engine: Annotated[Literal["local", "spark"], CaseInsensitive] = "local"
    url: str | None = Field(None, repr=False)
    """Spark's master URL or a Spark Connect URL. None means the session of `cdm`."""
    snapshot_dir: str | None = Field(None, min_length=1)
    """A directory or URI that the driver and every worker can read and write."""
    config: dict[str, str | int | float | bool] = Field({}, repr=False)
    """Spark properties."""

    @field_validator("snapshot_dir")
    @classmethod
    def _resolve_snapshot_dir(cls, location: str | None, info: ValidationInfo) -> str | None:
        return location if location is None or "://" in location else str(resolve_settings_path(Path(location), info))

    @model_validator(mode="after")
    def _validate_engine(self) -> Self:
        if self.engine == "spark" and self.snapshot_dir is None:
            raise ValueError('engine = "spark" requires snapshot_dir, which the driver and every worker can write')
        if self.engine == "local" and (self.url or self.snapshot_dir or self.config):
            raise ValueError('url, snapshot_dir and config are for Spark. Add engine = "spark", or remove them')
        return self


def get_core_count() -> int:
    return os.process_cpu_count() or 1


class SiteSettings(Settings):
    """site.toml, without the analyses' own tables."""

    name: SiteName
    cdm: str = Field(min_length=1, repr=False)
    """A database URL, or the path of a directory or database file."""
    cdm_schema: str | None = None
    vocabulary_schema: str | None = None
    work_dir: SitePath = Field(Path("work"), validate_default=True)
    ledger_dir: SitePath | None = None
    """None means the user's data directory."""
    connect: dict[str, Any] = Field({}, repr=False)
    """Keyword arguments for the database driver. They may include credentials."""
    min_cell_count: MinCellCount = 11
    min_people_per_cell: int = Field(0, ge=0, le=10_000)
    date_order: Annotated[Literal["dmy", "mdy"] | None, CaseInsensitive] = None
    """How to read dates such as 01/02/2024, if the files are ambiguous."""
    time_zone: str | None = Field(None, max_length=64)
    """The hospital's IANA time zone, to which times with a UTC offset are converted. None infers it from the CDM."""
    note_modifiers: dict[str, ModifierMeaning] = Field({})
    """The meaning of NOTE_NLP modifiers that are not built in, by "name" or "name=value"."""
    note_coverage: NoteCoverage = NoteCoverage()
    icd_revision: Literal[9, 10] | None = None
    """The ICD revision of all diagnoses. It resolves the V and E codes that are valid in both."""
    icd_editions: Annotated[tuple[str, ...], OneOrMany, AfterValidator(validate_icd_editions)] = ()
    """The vocabularies, such as ICD10GM, of the ICD codes in source values."""
    serial_number_tables: Annotated[
        tuple[
            Literal["condition_occurrence", "drug_exposure", "procedure_occurrence", "measurement", "observation"], ...
        ],
        OneOrMany,
    ] = ()
    """Tables whose all-digit source values are local serial numbers, and not codes."""
    lab_limits: tuple[LabLimits, ...] | None = None
    memory_limit_mb: int = Field(BASE_MEMORY_MB + MEMORY_PER_TASK_MB * min(get_core_count(), 8), ge=200, le=10**7)
    execution: ExecutionSettings = ExecutionSettings()
    visit_concepts: VisitConcepts = VisitConcepts()
    cohort: SiteCohort = SiteCohort()
    annotator: AnnotatorSettings = AnnotatorSettings()
    privacy: SitePrivacy = SitePrivacy()

    @model_validator(mode="before")
    @classmethod
    def _resolve_cdm_path(cls, values: Any, info: ValidationInfo) -> Any:
        cdm = values.get("cdm") if isinstance(values, dict) else None
        if isinstance(cdm, str | Path) and cdm and "://" not in str(cdm):
            return {**values, "cdm": str(resolve_settings_path(Path(cdm), info))}
        return values

    @property
    def patient_data_directory(self) -> Path:
        # Keyed by site name, because in a rehearsal the site files in one directory share a work_dir.
        return self.work_dir / self.name / "patient-data"

    @property
    def database_memory_mb(self) -> int:
        """The part of `memory_limit_mb` that a DuckDB instance may use before it spills."""
        return max(200, self.memory_limit_mb // 2)

    def remove_connection_settings(self) -> Self:
        """Return the settings without URLs and credentials, which a task must not carry to a worker."""
        return self.model_copy(update={"cdm": "", "connect": {}, "execution": ExecutionSettings()})
