"""The [cohort] table of study.toml."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from omop_topics.common.settings_types import CaseInsensitive, Settings, StudyFile, VisitKind
from omop_topics.study.atlas_definition import read_atlas_definition

MAX_OFFSET_DAYS = 150 * 366
MAX_SUBCOHORTS = 20


def _validate_atlas_file(path: Path) -> Path:
    read_atlas_definition(path)
    return path


def _normalize_visit_kinds(value: Any) -> Any:
    """Return one kind as text and several as a sorted tuple, so that equal settings have equal fingerprints."""
    if not isinstance(value, list | tuple):
        return value
    kinds = sorted({str(kind).strip().lower() for kind in value})
    if not kinds or not set(kinds) <= set(get_args(VisitKind)):
        raise ValueError(f"list one or more of {', '.join(get_args(VisitKind))}")
    return kinds[0] if len(kinds) == 1 else tuple(kinds)


def _validate_window(value: Any) -> Any:
    if value is not None and not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("give the first and last day from the index date, as in [-365, -1]")
    return value


DefinitionId = Annotated[int, Field(ge=0, lt=2**63)]
_DayOffset = Annotated[int, Field(ge=-MAX_OFFSET_DAYS, le=MAX_OFFSET_DAYS)]
_SubcohortName = Annotated[str, Field(pattern=r"^\w[\w .-]{0,59}$")]


class CohortDefinition(Settings):
    """The source of an OHDSI cohort's entries."""

    atlas: Annotated[StudyFile, AfterValidator(_validate_atlas_file)] | None = None
    """An ATLAS cohort definition, which each site evaluates."""
    definition_id: DefinitionId | None = None
    """A cohort_definition_id in each site's OHDSI cohort table or file."""

    @property
    def has_definition(self) -> bool:
        return self.atlas is not None or self.definition_id is not None

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.atlas is not None and self.definition_id is not None:
            raise ValueError("atlas and definition_id both define the cohort; remove one of them")
        return self


def _expand_subcohort(value: Any) -> Any:
    if isinstance(value, bool) or value == {}:
        raise ValueError("give an ATLAS file or a definition_id")
    if isinstance(value, str | Path):
        return {"atlas": value}
    return {"definition_id": value} if isinstance(value, int) else value


class CohortSettings(CohortDefinition):
    """The cohort's people, their entries, qualifying visits and event bounds. By default, everyone."""

    visits: Annotated[
        VisitKind | tuple[VisitKind, ...] | None, CaseInsensitive, BeforeValidator(_normalize_visit_kinds)
    ] = None
    start: date | None = None
    end: date | None = None
    min_age: int | None = Field(None, ge=0, le=150)
    max_age: int | None = Field(None, ge=0, le=150)
    sex: Annotated[Literal["female", "male"] | None, CaseInsensitive] = None
    prior_observation_days: int = Field(0, ge=0, le=MAX_OFFSET_DAYS)
    window: Annotated[tuple[_DayOffset, _DayOffset] | None, BeforeValidator(_validate_window)] = None
    """The first and last day of the events, from the index date."""
    sample: float = Field(1.0, gt=0, le=1)
    subcohorts: dict[_SubcohortName, Annotated[CohortDefinition, BeforeValidator(_expand_subcohort)]] = Field(
        {}, max_length=MAX_SUBCOHORTS
    )

    @property
    def visit_kinds(self) -> tuple[VisitKind, ...]:
        return (self.visits,) if isinstance(self.visits, str) else self.visits or ()

    @property
    def has_index_dates(self) -> bool:
        return self.has_definition or self.visits is not None

    @property
    def selects_people(self) -> bool:
        """Whether the cohort can be smaller than the sample of the CDM."""
        return self.has_index_dates or (self.start, self.end, self.min_age, self.max_age, self.sex) != (None,) * 5

    @property
    def bounds_events(self) -> bool:
        """Whether events outside `window`, `start` and `end` are excluded."""
        return (self.window, self.start, self.end) != (None, None, None)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.start and self.end and self.start > self.end:
            raise ValueError("start is after end; swap them")
        if self.min_age is not None and self.max_age is not None and self.min_age > self.max_age:
            raise ValueError("min_age is above max_age; swap them")
        if self.window and self.window[0] > self.window[1]:
            raise ValueError("the first day of window is after its last day; swap them")
        if (self.window or self.prior_observation_days) and not self.has_index_dates:
            setting = "window" if self.window else "prior_observation_days"
            raise ValueError(f"{setting} counts days from an index date; also set atlas, definition_id or visits")
        return self

    def to_format_1(self) -> CohortSettings:
        return _Format1CohortSettings.model_construct(**dict(self)) if self.start or self.end else self


class _Format1CohortSettings(CohortSettings):
    """In format 1, `start` and `end` select people and visits, and do not bound the events."""

    @property
    def bounds_events(self) -> bool:
        return self.window is not None
