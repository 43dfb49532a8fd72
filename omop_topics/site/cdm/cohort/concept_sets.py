"""Concept sets, resolved against the vocabulary rows of a snapshot."""

from collections.abc import Collection, Iterable

from duckdb import DuckDBPyConnection

from omop_topics.vocabulary.concept_set import ConceptSet, Members


def build_in_condition(column: str, ids: Iterable[int]) -> str:
    """Return a SQL condition, never NULL, for whether `column` is one of `ids`."""
    id_list = ", ".join(str(int(concept_id)) for concept_id in sorted(ids))
    return f"coalesce({column} IN ({id_list}), false)" if id_list else "false"


def _add_descendants(db: DuckDBPyConnection, ids: Iterable[int], ancestor_ids: Collection[int]) -> set[int]:
    if not ancestor_ids:
        return set(ids)
    descendant_sql = (
        f"SELECT descendant_id FROM concept_ancestor WHERE {build_in_condition('ancestor_id', ancestor_ids)}"
    )
    return {*ids, *(row[0] for row in db.execute(f"{descendant_sql} AND descendant_id NOT NULL").fetchall())}


def resolve_members(db: DuckDBPyConnection, members: Members) -> set[int]:
    """Return the concept ids of `members`, including listed ids that are absent from the vocabulary tables."""
    ids = _add_descendants(db, members.ids, members.ancestor_ids)
    if (
        members.mapped_ids
        and db.execute("FROM information_schema.tables WHERE table_name = 'concept_relationship'").fetchall()
    ):
        is_target = build_in_condition(
            "target_id", _add_descendants(db, members.mapped_ids, members.mapped_ancestor_ids)
        )
        ids.update(
            row[0] for row in db.execute(f"SELECT source_id FROM concept_relationship WHERE {is_target}").fetchall()
        )
    if members.codes:
        coded_concepts = db.execute(
            "SELECT concept_id, vocabulary_id, code FROM concept WHERE vocabulary_id NOT NULL AND code NOT NULL"
        ).fetchall()
        ids.update(
            concept_id for concept_id, vocabulary, code in coded_concepts if members.contains_code(vocabulary, code)
        )
    return ids - {0, None}


def resolve_concept_set(db: DuckDBPyConnection, concepts: ConceptSet) -> list[int]:
    """Return the included ids of `concepts` that are not excluded, in ascending order."""
    return sorted(resolve_members(db, concepts.included) - resolve_members(db, concepts.excluded))


def build_membership_condition(db: DuckDBPyConnection, concepts: ConceptSet) -> str:
    """Return a SQL condition: concept_id or source_concept_id is included, and neither is excluded."""
    is_included, is_excluded = (
        f"({build_in_condition('concept_id', ids)} OR {build_in_condition('source_concept_id', ids)})"
        for ids in (resolve_members(db, concepts.included), resolve_members(db, concepts.excluded))
    )
    return f"({is_included} AND NOT {is_excluded})"
