"""Moving the rows of NOTE_NLP, which has no person_id, to the buckets of their notes' people."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.site.cdm.extraction.cohort_selection import merge_datasets
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables
from omop_topics.site.execution.row_store import Dataset, concatenate_datasets

SHARED_NOTES = "shared_note"
"""The dataset of (note_id, person_id) for each note_id that several people have."""
_OWNERS = "note_owner"


def _count_concepts(partition: Partition) -> Dataset:
    partition.load_table("note_nlp", ("note_id", "concept_id"))
    return partition.write_query(
        "SELECT note_id, count(DISTINCT concept_id) AS concept_count FROM note_nlp GROUP BY note_id", "note_id"
    )


def derive_processed_notes(tables: PartitionedTables) -> None:
    """Store processed_note from a note_nlp that has every concept and is still in buckets by note_id."""
    datasets = list(tables.partition(["note_nlp"], 0.5).map(_count_concepts, "Listing processed notes"))
    tables.commit_datasets({"processed_note": concatenate_datasets(datasets)})


def _index_owners(partition: Partition) -> Dataset:
    return partition.store.write_table(partition.read_table("note", ("note_id", "person_id")), "note_id")


def _route_part(names: list[str], partition: Partition) -> dict[str, Dataset]:
    partition.load_table(_OWNERS)
    owners = partition.loaded_tables[_OWNERS].drop_null()
    datasets = {
        SHARED_NOTES: partition.write_query(f"""
            SELECT DISTINCT note_id, person_id FROM {_OWNERS} SEMI JOIN (
                SELECT note_id FROM {_OWNERS} GROUP BY note_id HAVING min(person_id) < max(person_id)
            ) USING (note_id)""")
    }
    for name in names:
        rows = partition.read_table(name)
        person_ids: pa.ChunkedArray = owners["person_id"].take(pc.index_in(rows["note_id"], owners["note_id"]))
        datasets[name] = partition.store.write_table(rows.append_column("person_id", person_ids))
    return datasets


def route_note_rows(tables: PartitionedTables, names: list[str]) -> None:
    """Store the datasets `names`, which are in buckets by note_id, in buckets by person. Also store SHARED_NOTES."""
    owners = concatenate_datasets(list(tables.partition(["note"]).map(_index_owners, "Indexing notes")))
    tables.commit_datasets({_OWNERS: owners})
    parts = tables.partition([_OWNERS, *names], 0.5).map(partial(_route_part, names), "Linking mentions to people")
    tables.commit_datasets({**merge_datasets(list(parts)), _OWNERS: None})
