"""Storage of the fitted model and the admissions' timelines in the work directory."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from omop_topics.analyses.orders.site.recommender import Recommender
from omop_topics.analyses.orders.site.timelines import IntegerArray, Timelines
from omop_topics.common.errors import UserError
from omop_topics.site.workspace.stored_arrays import load_arrays, store_arrays

MODEL_FILE, ADMISSIONS_FILE, VISIT_INDEX_FILE = "order_model.npz", "admissions.npz", "admission_visits.npz"
type VisitTimelines = tuple[Timelines, IntegerArray, IntegerArray]
"""A partition's timelines, its admissions' visit IDs, and the admission index of each."""


def _store_record(path: Path, record: Recommender | Timelines, **extra_arrays: Any) -> None:
    store_arrays(path, **{field.name: getattr(record, field.name) for field in fields(record)}, **extra_arrays)


def _get_admissions_path(directory: Path, partition_index: int) -> Path:
    return directory / (f"admissions.{partition_index}.npz" if partition_index else ADMISSIONS_FILE)


def is_stored(directory: Path) -> bool:
    """Return whether the model and all admissions are stored. The user may have deleted a damaged file."""
    if not (directory / MODEL_FILE).exists():
        return False
    if not (directory / VISIT_INDEX_FILE).exists():  # Format 1 has one partition and no index.
        return (directory / ADMISSIONS_FILE).exists() and not _get_admissions_path(directory, 1).exists()
    (offsets,) = load_arrays(directory / VISIT_INDEX_FILE, "offsets")
    return all(_get_admissions_path(directory, index).exists() for index in range(len(offsets) - 1))


def store_model(directory: Path, model: Recommender) -> None:
    _store_record(directory / MODEL_FILE, model)


def load_model(directory: Path) -> Recommender:
    return Recommender(*load_arrays(directory / MODEL_FILE, *(field.name for field in fields(Recommender))))


def store_admissions(directory: Path, partitions: Iterable[VisitTimelines]) -> None:
    """Store one file for each partition, and an index of their visits. Call `store_model` afterwards."""
    # An interrupted run must not leave an earlier model beside timelines with other items.
    (directory / MODEL_FILE).unlink(missing_ok=True)
    partition_visit_ids = []
    for index, (timelines, visit_ids, admissions) in enumerate(partitions):
        _store_record(_get_admissions_path(directory, index), timelines, visit_ids=visit_ids, admissions=admissions)
        partition_visit_ids.append(visit_ids)
    offsets = np.cumsum([0, *map(len, partition_visit_ids)])
    store_arrays(directory / VISIT_INDEX_FILE, visit_ids=np.concatenate(partition_visit_ids), offsets=offsets)


def _find_visit(visit_ids: IntegerArray, visit_id: int) -> IntegerArray:
    indices = np.flatnonzero(visit_ids == visit_id)
    if len(indices) != 1:
        raise UserError(
            "That visit_occurrence_id does not identify exactly one admission in the study's snapshot. "
            "Check the ID, or pass the admission's items instead."
        )
    return indices


def load_admission(directory: Path, visit_id: int) -> tuple[Timelines, IntegerArray]:
    """Return the timelines of the partition that has `visit_id`, and a one-element array with its admission index."""
    partition_index = 0
    if (directory / VISIT_INDEX_FILE).exists():
        visit_ids, offsets = load_arrays(directory / VISIT_INDEX_FILE, "visit_ids", "offsets")
        partition_index = np.searchsorted(offsets, _find_visit(visit_ids, visit_id), "right").item() - 1
    names = ["visit_ids", "admissions", *(field.name for field in fields(Timelines))]
    visit_ids, admissions, *arrays = load_arrays(_get_admissions_path(directory, partition_index), *names)
    return Timelines(*arrays), admissions[_find_visit(visit_ids, visit_id)]
