from contextlib import closing

import pyarrow as pa

from omop_topics.site.cdm.database import ROW_GROUP_SIZE, connect_database
from omop_topics.site.cdm.extraction.extractors import Query
from omop_topics.site.cdm.extraction.row_transfer import RowTransfer
from omop_topics.site.cdm.extraction.sql_script import OfflineSource


def test_store_table_mixed_batches_are_stored_once_and_freed(tmp_path):
    batch_size, allocated_bytes = ROW_GROUP_SIZE + 7, []

    class MemoryTrackingSource(OfflineSource):
        def read_batches(self, sql, subject):
            for index in range(20):
                allocated_bytes.append(pa.total_allocated_bytes())
                ids = pa.arange(index * batch_size, (index + 1) * batch_size)
                yield pa.table({"ids": ids.cast(pa.string()) if index == 3 else ids})

    with closing(connect_database(work_dir=tmp_path)) as db:
        query = Query("", "PERSON", {"person_id": "person_id"})
        types = {"absent": "DATE", "person_id": "BIGINT"}
        RowTransfer(MemoryTrackingSource("duckdb"), types, [query]).store_table(db, "person")
        counts = db.execute("SELECT count(*), count(DISTINCT person_id), count(absent) FROM person").fetchone()
    assert counts == (20 * batch_size, 20 * batch_size, 0)
    assert allocated_bytes[-1] - allocated_bytes[0] < 5 * 8 * batch_size
