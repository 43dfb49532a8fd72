"""The CSV tables of the process analysis."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from omop_topics.analyses.process.coordinator.clustering import DISTANCES, Clustering, compute_distance_matrix
from omop_topics.analyses.process.coordinator.pooling import CurveSet
from omop_topics.exchange.tables import RELEASED, SUPPRESSED

EVENT_MISSING, VARIABLE_MISSING = "event missing", "variable missing"
TOO_NOISY = "too noisy"
type StatusArray = NDArray[np.str_]


def compute_statuses(curves: CurveSet, missing_data: Mapping[str, Collection[tuple[str, str]]]) -> StatusArray:
    """Return the status of each (site, variable, event). `missing_data` has each site's (MISSING_DATA code, name)."""
    is_event_missing = np.zeros((len(curves.sites), 1, len(curves.events)), dtype=bool)
    is_variable_missing = np.zeros((len(curves.sites), len(curves.variables), 1), dtype=bool)
    for site_index, site in enumerate(curves.sites[1:], start=1):
        notices = missing_data[site]
        is_event_missing[site_index, 0] = [("event", event) in notices for event in curves.events]
        is_variable_missing[site_index, :, 0] = [("variable", variable) in notices for variable in curves.variables]
    is_event_missing[0], is_variable_missing[0] = is_event_missing[1:].all(axis=0), is_variable_missing[1:].all(axis=0)
    return np.select(
        [curves.is_released, is_variable_missing, is_event_missing],
        [RELEASED, VARIABLE_MISSING, EVENT_MISSING],
        TOO_NOISY if curves.is_private else SUPPRESSED,
    )


def _build_key_columns(curves: CurveSet, indices: NDArray[np.intp]) -> dict[str, pa.Array]:
    axes = {"site": curves.sites, "variable": curves.variables, "event": curves.events}
    return {
        key: pa.array(names).take(axis_indices)
        for (key, names), axis_indices in zip(axes.items(), indices.T, strict=True)
    }


def build_curve_table(curves: CurveSet, status: StatusArray) -> pa.Table:
    """Return a row per curve and lag. A suppressed curve has rows without values; a missing curve has no rows."""
    has_rows = curves.is_released | np.isin(status, [SUPPRESSED, TOO_NOISY])
    lower, upper = curves.compute_interval()
    value_columns = {"correlation": curves.r, "lower": lower, "upper": upper}
    if curves.noise_sd is not None:
        value_columns |= {"unshrunken_correlation": curves.unbiased_r, "noise_sd": curves.noise_sd}
    curve_indices = np.repeat(np.arange(has_rows.sum()), len(curves.lags))
    return pa.table(
        {
            **{
                name: keys.take(curve_indices)
                for name, keys in _build_key_columns(curves, np.argwhere(has_rows)).items()
            },
            "lag": np.tile(curves.lags, has_rows.sum()),
            **{name: np.round(values[has_rows].ravel(), 4) + 0.0 for name, values in value_columns.items()},
            "status": pa.array(status[has_rows], pa.string()).take(curve_indices),
        }
    )


def build_peak_table(curves: CurveSet, status: StatusArray) -> pa.Table:
    """Return a row for every site, variable and event, with or without a curve."""
    is_unreleased = ~curves.is_released.ravel()
    is_empty = dict.fromkeys(("people_low", "people_high"), np.isnan(curves.people_low).ravel())
    if curves.is_private:
        is_empty |= dict.fromkeys(("peak_lag", "peak_correlation"), ~curves.is_significant.ravel())
    value_columns = {
        "people_low": np.nan_to_num(curves.people_low).astype(np.int64),
        "people_high": np.nan_to_num(curves.people_high).astype(np.int64),
        "peak_lag": curves.lags[curves.peak_index],
        "peak_correlation": np.round(curves.peak_correlation, 4),
        "clear": curves.is_significant,
    }
    return pa.table(
        {
            **_build_key_columns(curves, np.argwhere(np.ones(status.shape))),
            **{
                name: pa.array(values.ravel(), mask=is_empty.get(name, is_unreleased))
                for name, values in value_columns.items()
            },
            "status": status.ravel(),
        }
    )


def _build_distance_rows(curves: CurveSet) -> list[dict[str, Any]]:
    rows = []
    for event_index, event in enumerate(curves.events):
        indices = np.flatnonzero(curves.is_clustered[:, event_index])
        matrices = {
            distance: compute_distance_matrix(curves.r[0, indices, event_index], distance) for distance in DISTANCES
        }
        rows += [
            {
                "event": event,
                "variable_a": curves.variables[indices[a]],
                "variable_b": curves.variables[indices[b]],
                **{distance: matrix[a, b] for distance, matrix in matrices.items()},
            }
            for a, b in combinations(range(len(indices)), 2)
        ]
    return rows


def build_cluster_tables(curves: CurveSet, clusterings: Sequence[Clustering]) -> dict[str, pa.Table]:
    """Return the pairwise distances, the merges of each tree and the agreement of the linkages, by CSV name."""
    merge_rows, agreement_rows = [], []
    for clustering in clusterings:
        keys = {"event": clustering.event, "variables": clustering.variable_set, "distance": clustering.distance}
        agreement_rows.append(
            {
                **keys,
                "cophenetic_correlation": clustering.cophenetic_correlation,
                "shared_clusters": clustering.shared_cluster_fraction,
            }
        )
        merge_rows += [
            {**keys, "linkage": linkage, "step": step, "height": height}
            | {"left": " ".join(tree.members[int(left)]), "right": " ".join(tree.members[int(right)])}
            for linkage, tree in clustering.trees.items()
            for step, (left, right, height, _) in enumerate(tree.merges, start=1)
        ]
    return {
        "process_distances": pa.Table.from_pylist(_build_distance_rows(curves)),
        "process_clusters": pa.Table.from_pylist(merge_rows),
        "process_linkage_agreement": pa.Table.from_pylist(agreement_rows),
    }
