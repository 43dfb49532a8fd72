"""Conversion of a snapshot's admissions to timelines of orders, diagnoses, abnormal results and demographics."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS
from omop_topics.analyses.orders.shared.settings import Settings, SiteSettings
from omop_topics.analyses.orders.site.conventions import (
    ADMISSION,
    ConventionEvidence,
    Conventions,
    DiagnosisLevel,
    select_diagnosis_level,
)
from omop_topics.analyses.orders.site.event_order import sort_events
from omop_topics.analyses.orders.site.timelines import DAY, HOUR, IntegerArray, Timelines
from omop_topics.analyses.orders.site.timestamp_quality import (
    BILLING_TYPES,
    DISCHARGE_STATUSES,
    MIDNIGHT,
    TimestampEvidence,
    build_copied_timestamp_sql,
)
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.clinical.episodes import create_admission_tables
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import generate_table_name
from omop_topics.site.cdm.terms.term_events import TermEvents, build_term_events
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.site.execution.inferences import infer_once, is_reference_partition
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.vocabulary.terms import FIRST_LOCAL_CONCEPT_ID

OPEN_DISCHARGE_TIME = 2**31 - 1
_NAME_PREFIXES = {"diagnosis": "Diagnosis: ", "result": "Result: "}
ADMISSIONS_SQL = "(SELECT *, start_time AS time, start_day AS day, 0 AS record_type FROM admission WHERE qualifies)"
type OrdersContext = SiteContext[Settings, SiteSettings]


def build_item_rules(settings: Settings) -> dict[str, TermRule]:
    """Return the TermRule of each item kind. The kind is the prefix of its terms."""
    base_rule = TermRule(
        "drugs", exclude=settings.routine_orders, exclude_record_types=settings.exclude_record_types, times=True
    )
    return {
        "drug": replace(base_rule, ingredients=True, routes=True),
        "test": replace(base_rule, domain="lab_tests"),
        "procedure": replace(base_rule, domain="procedures"),
        "diagnosis": replace(base_rule, domain="conditions", level="source", parents=4),
        "result": replace(base_rule, domain="measurements"),
    }


def _to_standard_level(diagnosis_rule: TermRule) -> TermRule:
    return replace(diagnosis_rule, level="standard", parents=1)


def get_item_requirements(settings: Settings) -> DataRequirements:
    rules = build_item_rules(settings)
    requirements = _to_standard_level(rules["diagnosis"]).requirements | DataRequirements(
        tables=(
            TableRequirement("provider"),
            TableRequirement("visit_occurrence", ("provider_id",)),
            TableRequirement("condition_occurrence", ("status_concept_id",)),
        )
    )
    for rule in rules.values():
        requirements |= rule.requirements
    return requirements


def partition_items(context: OrdersContext) -> Partitioned[OrdersContext]:
    # Reading timelines takes about twice the memory of the rows again.
    return context.partition(get_item_requirements(context.settings), size_factor=0.55)


def _pack_person_days(rows: pa.Table) -> pa.ChunkedArray:
    """Return one key per row. Keys of different people collide only on overflow, which retains an unused row."""
    return pc.add(pc.multiply(rows["person_id"], 2**23), rows["day"].cast(pa.int32()))


def _drop_unused_measurements(snapshot: Snapshot, requirements: DataRequirements, day_count: int) -> None:
    """Remove the rows that neither a visit id nor a date can link to the first `day_count` days of an admission.

    They are most of the largest table, and several queries would scan them. No timeline or hash changes.
    """
    db, rows = snapshot.db, snapshot.get_columns("measurement", requirements.get_columns("measurement"))
    visit_ids = db.sql("SELECT visit_id FROM admission_visit WHERE qualifies").to_arrow_table()["visit_id"]
    first_days = db.sql(
        f"SELECT person_id, start_day + range::INTEGER AS day FROM admission, range({day_count + 1}) WHERE qualifies"
    ).to_arrow_table()
    has_visit, has_day = pc.is_in(rows["visit_id"], visit_ids), pc.is_in(*map(_pack_person_days, (rows, first_days)))
    db.execute("DROP VIEW measurement")
    db.register("measurement", rows.filter(pc.or_(has_visit, has_day)))


class ItemSource(NamedTuple):
    """The events of one item kind, in any order and possibly with duplicates."""

    terms: tuple[str, ...]
    names: tuple[str, ...]
    admission: IntegerArray
    term_index: IntegerArray
    second: IntegerArray


class TimelineReader:
    """Reads one partition. Only the normal ranges depend on the split, so all else is read once.

    As a context manager, it drops its largest temporary tables on exit.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        settings: Settings,
        conventions: Conventions | None = None,
        include_team: bool = False,
        *,
        force_whole_days: bool = False,
    ) -> None:
        """Without `conventions`, they are detected in the first partition, and `force_whole_days` applies."""
        snapshot.require_table("visit_occurrence")
        create_admission_tables(snapshot)
        self._snapshot, self._db, self._settings, self._include_team = snapshot, snapshot.db, settings, include_team
        self._temporary_tables: list[str] = []
        self.span_seconds = DAY * (1 + ceil(settings.horizon_hours[-1] / 24))
        self.rules = build_item_rules(settings)
        # The first partition needs every measurement, to estimate normal ranges.
        if not is_reference_partition() and snapshot.has_table("measurement"):
            _drop_unused_measurements(snapshot, get_item_requirements(settings), self.span_seconds // DAY)
        self.events = {kind: self._build_events(self.rules[kind]) for kind in ORDER_KINDS}
        self._diagnoses: dict[DiagnosisLevel, TermEvents] = {}
        self.events["diagnosis"] = self._get_diagnoses(
            conventions.diagnosis_level
            if conventions
            else infer_once("diagnosis level", lambda: select_diagnosis_level(self._diagnosis_coverage))
        )
        self.linked_events = {kind: self._select_linked_events(events) for kind, events in self.events.items()}
        """By event kind: a subquery or table of the events, with their admission's start."""
        self.conventions = conventions or infer_once(
            "order conventions", lambda: self.evidence.infer_conventions(force_whole_days)
        )
        self.whole_days = self.conventions.whole_days
        self.admission_table = self._store_admissions()
        """The included admissions: admission (the index), admission_id and origin (the timestamp of time 0)."""
        self.person, self._person_index, self.discharge = self._fetch_arrays(
            f"SELECT person_id, person_index, discharge FROM {self.admission_table} ORDER BY admission"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        for table_name in self._temporary_tables if exception_type is None else ():
            self._db.execute(f"DROP TABLE {table_name}")

    def _fetch_arrays(self, sql: str) -> list[IntegerArray]:
        return [np.asarray(column) for column in self._db.execute(sql).fetchnumpy().values()]

    def _build_events(self, rule: TermRule, reference_person_indices: IntegerArray | None = None) -> TermEvents:
        return build_term_events(
            self._snapshot, rule, scope="admissions", reference_person_indices=reference_person_indices
        )

    def _get_diagnoses(self, level: DiagnosisLevel) -> TermEvents:
        if level not in self._diagnoses:
            rule = self.rules["diagnosis"]
            self._diagnoses[level] = self._build_events(rule if level == "source" else _to_standard_level(rule))
        return self._diagnoses[level]

    @cached_property
    def _diagnosis_coverage(self) -> Counter[DiagnosisLevel]:
        coverage: Counter[DiagnosisLevel] = Counter()
        for level in DiagnosisLevel.__value__.__args__:
            sql = f"SELECT count(DISTINCT admission_id) FROM ({self._get_diagnoses(level).sql})"
            ((coverage[level],),) = self._db.execute(sql).fetchall()
        return coverage

    @cached_property
    def evidence(self) -> ConventionEvidence:
        """The evidence of this partition. It also stores `linked_events`, which are then read more than once."""
        for kind, sql in self.linked_events.items():
            table_name = self.linked_events[kind] = generate_table_name("linked")
            self._db.execute(f"CREATE TEMP TABLE {table_name} AS FROM {sql}")
            self._temporary_tables.append(table_name)
        relations = {**self.linked_events, ADMISSION: ADMISSIONS_SQL}
        timestamps = {kind: TimestampEvidence.from_relation(self._db, sql) for kind, sql in relations.items()}
        return ConventionEvidence(self._diagnosis_coverage, timestamps)

    def _select_linked_events(self, events: TermEvents) -> str:
        is_final, start_time, is_in_span, joins = "false", "start_time", "true", ""
        # Detecting billing dates that were copied from the admission requires the rows of the whole stay.
        if events.rule.domain in ("conditions", "procedures"):
            # After a transfer, an ETL copies the start of the later visit, not of the admission.
            start_time = "coalesce(visit_start, start_time)"
            joins = """LEFT JOIN (SELECT DISTINCT person_id, start_time AS visit_start FROM visit) AS v
                ON v.person_id = e.person_id AND visit_start = e.time"""
        else:
            is_in_span = f"e.day - start_day <= {self.span_seconds // DAY}"
        if events.rule.domain == "conditions":
            is_final = f"{build_in_condition('type_concept_id', BILLING_TYPES)} OR c.person_id NOT NULL"
            joins += f"""
                LEFT JOIN (SELECT DISTINCT person_id, day, time FROM condition_occurrence
                           WHERE {build_in_condition("status_concept_id", DISCHARGE_STATUSES)}) AS c
                ON c.person_id = e.person_id AND c.day = e.day AND c.time IS NOT DISTINCT FROM e.time"""
        return f"""(
            SELECT admission_id, term_index, e.day, e.time, start_day, {start_time} AS start_time,
                   type_concept_id AS record_type, {is_final} AS is_final
            FROM ({events.sql}) AS e JOIN admission USING (admission_id) {joins} WHERE {is_in_span})"""

    def _store_admissions(self) -> str:
        """Store the included admissions in a temporary table, and return its name."""
        table_name, end = generate_table_name("stay"), "end_day + INTERVAL 1 DAY"
        has_time_sql = self.conventions.profiles[ADMISSION].has_time_sql
        origin, is_included = ("start_day::TIMESTAMP", "true") if self.whole_days else ("start_time", has_time_sql)
        if not self.whole_days:
            end = f"if(end_time::TIME <> {MIDNIGHT}, end_time, {end})"
        self._db.execute(f"""
            CREATE TEMP TABLE {table_name} AS
            SELECT (row_number() OVER (ORDER BY admission_id) - 1)::INTEGER AS admission, admission_id, person_id,
                   person_index, age, provider_id, {origin} AS origin,
                   if(is_open, {OPEN_DISCHARGE_TIME}, epoch({end} - origin))::INTEGER AS discharge
            FROM {ADMISSIONS_SQL} WHERE {is_included}
        """)
        return table_name

    def _read_event_source(self, kind: str, events: TermEvents, linked_events: str) -> ItemSource:
        """Return `events` with the second at which each became available."""
        # Results use the timestamp profile of all tests, because the set of abnormal results depends on the split.
        profile_kind = "test" if kind == "result" else kind
        profile = self.conventions.profiles[profile_kind]
        delay = round(self._settings.result_delay_hours * HOUR) if kind == "result" else 0
        delayed_time = f"time + INTERVAL {delay} SECOND"
        if self.whole_days:
            delay_days = (DAY // 2 + delay) // DAY  # An untimed test counts from noon.
            available_time = (
                f"if({profile.has_time_sql}, ({delayed_time})::DATE, day + {delay_days}) + INTERVAL {DAY - 1} SECOND"
            )
        else:
            available_time = f"if({profile.has_time_sql}, {delayed_time}, day + INTERVAL {DAY - 1 + delay} SECOND)"
        copied_types = self.conventions.copied_types[profile_kind]
        is_deferred = f"is_final OR {build_copied_timestamp_sql(copied_types, profile, kind == 'diagnosis')}"
        columns = self._fetch_arrays(f"""
            SELECT admission, term_index, second::INTEGER AS second FROM (
                SELECT admission, term_index,
                       greatest(floor((epoch_us({available_time}) - epoch_us(origin)) / 1e6),
                                if({is_deferred}, discharge, {-self.span_seconds})) AS second
                FROM {linked_events} JOIN {self.admission_table} USING (admission_id)
            ) WHERE second < {self.span_seconds}
        """)
        name_prefix = _NAME_PREFIXES.get(kind, "")
        terms = tuple(f"{kind}:{term}" for term in events.terms)
        return ItemSource(terms, tuple(name_prefix + term_name for term_name in events.names), *columns)

    def _read_patient_source(self) -> ItemSource:
        """Return the age bin, sex and, if it is included, care team. All are available at admission."""
        table_name = generate_table_name("patient")
        self._temporary_tables.append(table_name)
        self._db.execute(f"""
            CREATE TEMP TABLE {table_name} AS
            WITH team AS (
                SELECT provider_id, min(specialty_concept_id) AS id FROM provider
                WHERE {self._include_team} AND specialty_concept_id BETWEEN 1 AND {FIRST_LOCAL_CONCEPT_ID - 1}
                GROUP BY provider_id
            ), concept_names AS (
                SELECT concept_id AS id, min(name) AS name FROM concept
                WHERE concept_id IN (SELECT id FROM team) GROUP BY concept_id
            ), age_bins AS (
                SELECT admission, if(age >= 80, '80+', (age // 10 * 10) || '-' || (age // 10 * 10 + 9)) AS age_bin
                FROM {self.admission_table} WHERE age NOT NULL)
            SELECT *, (dense_rank() OVER (ORDER BY term) - 1)::INTEGER AS term_index, -1 AS second FROM (
                SELECT admission, 'age:' || age_bin AS term, 'Age ' || age_bin AS name FROM age_bins
                UNION ALL SELECT admission, 'sex:' || sex, 'Sex: ' || sex
                FROM {self.admission_table} JOIN cohort USING (person_index) WHERE sex <> 'unknown'
                UNION ALL SELECT admission, 'team:' || id, 'Team: ' || coalesce(name, id::VARCHAR)
                FROM {self.admission_table} JOIN team USING (provider_id) LEFT JOIN concept_names USING (id))
        """)
        term_rows = self._db.execute(f"SELECT DISTINCT term, name FROM {table_name} ORDER BY term").fetchall()
        columns = self._fetch_arrays(f"SELECT admission, term_index, second FROM {table_name}")
        return ItemSource(tuple(term for term, _ in term_rows), tuple(name for _, name in term_rows), *columns)

    @cached_property
    def _sources(self) -> list[ItemSource]:
        sources = [self._read_event_source(kind, self.events[kind], sql) for kind, sql in self.linked_events.items()]
        return [*sources, self._read_patient_source()]

    def read_timelines(self, reference_admissions: IntegerArray) -> Timelines:
        """Return all timelines. Normal ranges are estimated only from the people of `reference_admissions`."""
        results = self._build_events(self.rules["result"], np.unique(self._person_index[reference_admissions]))
        sources = [*self._sources, self._read_event_source("result", results, self._select_linked_events(results))]
        offsets = np.cumsum([0, *(len(source.terms) for source in sources)]).tolist()
        starts, item, time = sort_events(
            np.concatenate([source.admission for source in sources]),
            np.concatenate([source.term_index + offset for source, offset in zip(sources, offsets, strict=False)]),
            np.concatenate([source.second for source in sources]),
            len(self.person),
        )
        self._snapshot.free_memory()
        return Timelines(
            terms=np.array([term for source in sources for term in source.terms], str),
            names=np.array([name for source in sources for name in source.names], str),
            n_orders=offsets[len(ORDER_KINDS)],
            person=self.person,
            discharge=self.discharge,
            starts=starts,
            item=item,
            time=time,
            whole_days=self.whole_days,
        )

    def read_visit_admissions(self) -> tuple[IntegerArray, IntegerArray]:
        """Return the admissions' visit IDs in ascending order, and the admission index of each."""
        visit_ids, admissions = self._fetch_arrays(
            f"SELECT visit_id, admission FROM admission_visit JOIN {self.admission_table} USING (admission_id) "
            "ORDER BY ALL"
        )
        return visit_ids, admissions
