"""A hospital's order sets. The CDM has none, so they are read from two tables: contents and uses."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS
from omop_topics.analyses.orders.shared.settings import SiteSettings
from omop_topics.analyses.orders.site.items import OrdersContext, TimelineReader, build_item_rules
from omop_topics.analyses.orders.site.timelines import DAY, PredictionTimes, expand_ranges
from omop_topics.analyses.orders.site.timestamp_quality import MIDNIGHT
from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.visit_references import (
    PERSON_ID,
    find_visit_candidates,
    merge_visit_candidates,
    parse_visit_references,
)
from omop_topics.site.cdm.requirements import SiteTable
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.site.cdm.terms.term_reader import RecordKey, TermReader
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import UserTable, normalize_name, read_user_table

_NAME_COLUMN = Column("order_set", ("order_set_name", "order_set_id", "name"))
CONTENTS_COLUMNS = (
    _NAME_COLUMN,
    Column("concept_id", ("order_concept_id",)),
    Column("route_concept_id", required=False),
)
USES_COLUMNS = (
    _NAME_COLUMN,
    Column("visit_occurrence_id", ("visit_id",)),
    Column("used_datetime", ("used_at", "use_datetime", "datetime", "used_date", "time", "date")),
)
MAX_MISDATED_FRACTION = 0.2


def get_site_tables(local_settings: SiteSettings) -> tuple[SiteTable, ...]:
    tables = (local_settings.order_sets_table, CONTENTS_COLUMNS), (local_settings.order_set_uses_table, USES_COLUMNS)
    return tuple(SiteTable(name, tuple(column.name for column in columns)) for name, columns in tables if name)


def _read_table(snapshot: Snapshot, path: Path | None, table: str | None, columns: tuple[Column, ...]) -> UserTable:
    if path:
        return read_user_table(path, columns)
    assert table
    return UserTable.from_site_table(table, snapshot.read_site_table(table).to_pydict())


def _normalize_set_names(table: UserTable) -> list[str]:
    normalize = cache(normalize_name)
    return table.require_values("order_set", [normalize(name) or None for name in table.get_text("order_set")])


class UseEvidence(NamedTuple):
    """What one partition shows of the validity of the uses."""

    candidates: pa.Table
    """From `find_visit_candidates`."""
    matched_count: int
    misdated_count: int


@dataclass(frozen=True)
class OrderSetContents:
    names: list[str]
    members: list[tuple[int, int, int]]
    """(set index, concept ID, route concept ID). Route 0 matches any route."""
    member_terms: list[tuple[int, str]]
    """(set index, term) for each member, read as each kind of order."""

    def build_matrix(self, orders: Sequence[str]) -> sparse.csr_array:
        """Return a binary matrix with shape (order sets, orders). A drug without a route matches every route."""
        columns = defaultdict(list)
        for column, term in enumerate(orders):
            for key in {term, term.partition("|route:")[0]}:
                columns[key].append(column)
        cells = sorted({(order_set, column) for order_set, term in self.member_terms for column in columns[term]})
        rows, order_indices = np.array(cells, np.int32).reshape(-1, 2).T
        return sparse.csr_array((np.ones(len(rows), np.float32), (rows, order_indices)), (len(self.names), len(orders)))


@dataclass(frozen=True)
class OrderSets:
    contents: OrderSetContents
    uses: pa.Table
    """row, visit_id, person_id, order_set (an index) and time, sorted by visit_id."""
    use_source: UserTable
    """The name and line numbers of the table of uses, for errors."""
    is_date_only: bool
    """Whether over half of the uses are at midnight."""

    def _select_uses(self, snapshot: Snapshot) -> pa.Table:
        """Return the uses of the partition's visits, without a scan of all uses."""
        visit_ids = snapshot.get_columns("visit", ["visit_id"])["visit_id"].drop_null().unique().sort().to_numpy()
        use_visit_ids = self.uses["visit_id"].to_numpy()
        starts, stops = use_visit_ids.searchsorted(visit_ids), use_visit_ids.searchsorted(visit_ids, "right")
        return self.uses.take(expand_ranges(starts, stops)[1])

    def read_uses(self, snapshot: Snapshot, reader: TimelineReader) -> tuple[PredictionTimes, UseEvidence]:
        """Return a partition's uses in each admission's first 24 hours, and its evidence for `validate_uses`.

        With whole days, a use is at the start of its day. Otherwise a use without a time of day is excluded.
        """
        db, uses = snapshot.db, self._select_uses(snapshot)
        candidates = find_visit_candidates(snapshot, uses.select(["row", "visit_id", "person_id"]))
        store_columns(db, "order_set_use", row=uses["row"], order_set=uses["order_set"], time=uses["time"])
        store_columns(db, "use_admission", row=candidates["row"], admission_id=candidates["admission_id"])
        matched_uses = "order_set_use JOIN use_admission USING (row)"
        ((matched_count, misdated_count),) = db.execute(f"""
            SELECT count(*),
                   count(*) FILTER (time::DATE < start_day - 1 OR (time::DATE > end_day + 1 AND NOT is_open))
            FROM {matched_uses} JOIN admission USING (admission_id)
        """).fetchall()
        time, end_time = ("time::DATE::TIMESTAMP", 2 * DAY) if reader.whole_days else ("time", DAY)
        columns = db.execute(f"""
            SELECT DISTINCT admission, floor(epoch({time} - origin))::BIGINT AS second, order_set
            FROM (FROM {matched_uses} WHERE {reader.whole_days} OR time::TIME <> {MIDNIGHT})
            JOIN {reader.admission_table} USING (admission_id)
            WHERE second BETWEEN {-DAY} AND least({end_time}, discharge) - 1 ORDER BY ALL
        """).fetchnumpy()
        evidence = UseEvidence(candidates, matched_count, misdated_count)
        return PredictionTimes(*map(np.asarray, columns.values())), evidence

    def validate_uses(self, snapshot: Snapshot, evidence: Sequence[UseEvidence]) -> None:
        """Raise UserError if a use contradicts its visit, or many are misdated, as when visits were renumbered."""
        candidates = pa.concat_tables([partition.candidates for partition in evidence])
        rows = candidates["row"].to_numpy()
        # A use is valid if its only candidate is its own person's, and most are.
        is_suspect = np.bincount(rows, 1 + candidates["has_other_person"].to_numpy(), len(self.uses)) > 1
        if is_suspect.any():
            references = self.uses.select(["row", "visit_id", "person_id"]).filter(is_suspect[self.uses["row"]])
            merge_visit_candidates(snapshot, self.use_source, references, [candidates.filter(is_suspect[rows])])
        matched_count = sum(partition.matched_count for partition in evidence)
        if sum(partition.misdated_count for partition in evidence) > MAX_MISDATED_FRACTION * matched_count:
            raise UserError(
                f"In {self.use_source.name}, over {MAX_MISDATED_FRACTION:.0%} of the uses have a used_datetime more "
                "than a day outside their admission. Export them with this CDM's visit_occurrence_id and its date "
                "shifts, if any."
            )


def _resolve_member_terms(context: OrdersContext, members: list[tuple[int, int, int]]) -> list[tuple[int, str]]:
    terms, rules = [], build_item_rules(context.settings)
    for kind in ORDER_KINDS:
        term_reader = TermReader(context.snapshot, rules[kind], None)
        for order_set, concept_id, route in members:
            if isinstance(matched_terms := term_reader.read_terms(RecordKey(concept_id, 0, None, route)), dict):
                terms += [(order_set, f"{kind}:{term}") for term in matched_terms]
    return terms


def read_order_sets(context: OrdersContext) -> OrderSets | None:
    """Return the site's order sets, if it has any. It reads local files, so a task must not call it."""
    snapshot, site, local_settings = context.snapshot, context.site, context.local_settings
    if not local_settings.has_order_sets:
        return None
    contents = _read_table(snapshot, local_settings.order_sets, local_settings.order_sets_table, CONTENTS_COLUMNS)
    uses = _read_table(
        snapshot, local_settings.order_set_uses, local_settings.order_set_uses_table, (*USES_COLUMNS, PERSON_ID)
    )
    for table in (contents, uses):
        if not len(table):
            raise UserError(f"{table.name} has no rows. Add rows, or remove order sets from [orders] in site.toml.")
    keys, use_keys = _normalize_set_names(contents), _normalize_set_names(uses)
    names_by_key = dict(sorted(zip(keys, contents.get_text("order_set"), strict=True)))
    set_indices = {key: index for index, key in enumerate(names_by_key)}
    if unmatched_rows := [row for row, key in enumerate(use_keys) if key not in set_indices]:
        raise uses.build_row_error(
            unmatched_rows[0],
            f"its order_set is not in {contents.name}. Add that set's orders there, or delete its uses.",
        )
    routes = (route or 0 for route in contents.parse_optional_ids("route_concept_id"))
    members = sorted(
        set(zip(map(set_indices.__getitem__, keys), contents.parse_ids("concept_id"), routes, strict=True))
    )
    use_rows = parse_visit_references(uses, range(len(uses)))
    if use_rows["visit_id"].null_count:
        uses.require_values("visit_occurrence_id", use_rows["visit_id"].to_pylist())
    times = pa.array(
        uses.require_values("used_datetime", uses.parse_times("used_datetime", site.date_order, site.time_zone)),
        pa.timestamp("us"),
    )
    use_rows = use_rows.append_column("order_set", pa.array([set_indices[key] for key in use_keys], pa.int32()))
    midnight_count = np.count_nonzero(times.to_numpy().view(np.int64) % (DAY * 10**6) == 0)
    return OrderSets(
        OrderSetContents(list(names_by_key.values()), members, _resolve_member_terms(context, members)),
        use_rows.append_column("time", times).sort_by("visit_id").combine_chunks(),
        replace(uses, line_numbers=array("i", uses.line_numbers), columns={}),
        bool(2 * midnight_count > len(times)),
    )
