"""Per-person hashes of each input of the cases analysis, for the ledger's differencing check."""

from dataclasses import replace

import numpy as np

from omop_topics.analyses.cases.shared.tables import CONCEPT_SEARCH, ICD
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.analyses.cases.site.study_data import StudyData
from omop_topics.site.disclosure.data_hashes import DataHashes, UInt64Array, hash_person_records, hash_strings


def _hash_values(name: str, person_ids: Int64Array, values: BoolArray | Int64Array | UInt64Array) -> DataHashes:
    return hash_person_records(name, person_ids, np.arange(len(person_ids)), values)


def hash_admission_inputs(data: StudyData) -> list[DataHashes]:
    """Return the hashes of each person's selected admission, in the order of `data.admissions`."""
    person_ids, strata = data.admissions.get_integer_column("person_id"), data.admissions.strata
    # A person's hash is the sum of those of their strata.
    stratum_hashes = _hash_values("", np.arange(len(strata)), hash_strings(list(strata))).hashes
    strata_sums = np.zeros(len(person_ids), np.uint64)
    for mask, stratum_hash in zip(strata.values(), stratum_hashes, strict=True):
        strata_sums += mask * stratum_hash
    rule_names = {CONCEPT_SEARCH: "cases concept search", ICD: "cases codes"}
    inputs = [
        DataHashes("cases features", person_ids, data.mentions.mention_hashes),
        DataHashes("cases documents", person_ids, data.mentions.document_hashes),
        DataHashes("cases strata", person_ids, strata_sums),
        *(
            _hash_values(rule_names[rule], person_ids, predictions)
            for rule, predictions in data.rule_predictions.items()
        ),
    ]
    # Labels can select another admission. That changes all of a person's inputs, even those that happen to be equal.
    admission_hashes = _hash_values("", person_ids, data.admissions.get_integer_column("start_day")).hashes
    return [replace(hashes, hashes=hashes.hashes + admission_hashes) for hashes in inputs]


def hash_labelled_inputs(
    data: StudyData, admission_hashes: list[DataHashes], rows: Int64Array, is_case: BoolArray
) -> list[DataHashes]:
    """Return `admission_hashes` at `rows`, and the hashes of the inputs that only labelled people contribute."""
    person_ids = data.admissions.get_integer_column("person_id")[rows]
    return [
        *(DataHashes(hashes.name, person_ids, hashes.hashes[rows]) for hashes in admission_hashes),
        _hash_values("cases ages", person_ids, data.admissions.get_integer_column("age")[rows]),
        _hash_values("cases labels", person_ids, is_case),
    ]
