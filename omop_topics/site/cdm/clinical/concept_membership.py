"""Matching a table's rows against many concept sets in one pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from omop_topics.site.cdm.cohort.concept_sets import build_in_condition, resolve_members
from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import generate_table_name, store_columns
from omop_topics.vocabulary.concept_set import ConceptSet, Members


def _resolve_all_members(db: Database, all_members: Sequence[Members]) -> list[list[int]]:
    """Return `resolve_members` of each of `all_members`, with one query for all their descendants."""
    is_ancestor = build_in_condition("ancestor_id", set().union(*(members.ancestor_ids for members in all_members)))
    sql = f"SELECT ancestor_id, list(descendant_id) FROM concept_ancestor WHERE {is_ancestor} GROUP BY ALL"
    descendant_ids, resolved_ids = dict(db.execute(sql).fetchall()), []
    for members in all_members:
        ids = members.ids.union(*(descendant_ids.get(ancestor_id, ()) for ancestor_id in members.ancestor_ids))
        resolved_ids.append(list(resolve_members(db, replace(members, ids=ids, ancestor_ids=frozenset()))))
    return resolved_ids


def build_membership_join(snapshot: Snapshot, table: str, concept_sets: Sequence[ConceptSet]) -> str:
    """Return a JOIN clause for rows of `table` that yields a row, with `set_index`, for each set that contains it.

    Membership is that of `build_membership_condition`.
    """
    db, members = snapshot.db, tuple(side for item in concept_sets for side in (item.included, item.excluded))
    resolved_ids = snapshot.get_shared(("resolved members", members), partial(_resolve_all_members, db, members))
    pairs = db.execute(f"SELECT DISTINCT coalesce(concept_id, 0), coalesce(source_concept_id, 0) FROM {table}")
    concept_ids = np.array(list(pairs.fetchnumpy().values()), np.int64)
    is_member = [
        np.isin(concept_ids, included).any(axis=0) & ~np.isin(concept_ids, excluded).any(axis=0)
        for included, excluded in batched(resolved_ids, 2, strict=True)
    ]
    set_indices, pair_indices = np.argwhere(is_member).T
    name, (member_ids, member_source_ids) = generate_table_name("membership"), concept_ids[:, pair_indices]
    store_columns(db, name, set_index=set_indices, member_id=member_ids, member_source_id=member_source_ids)
    return f"JOIN {name} ON member_id = coalesce(concept_id, 0) AND member_source_id = coalesce(source_concept_id, 0)"
