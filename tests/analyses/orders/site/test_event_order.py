import numpy as np
import pytest

from omop_topics.analyses.orders.site.event_order import sort_events


@pytest.mark.parametrize("event_count", [0, 1, 50_000])
def test_sort_events_with_duplicates_matches_sorted_set(event_count):
    """Odd admissions have no event, and times lie on both sides of the admission."""
    events = np.random.default_rng(0).integers(0, (100, 200, 8), (event_count, 3)) * (2, 1000, 9000) - (0, 90_000, 0)
    admission, time, item = events.astype(np.int32).T
    starts, item, time = sort_events(admission, item, time, 201)
    sorted_events = np.column_stack([np.repeat(np.arange(201), np.diff(starts)), time, item])
    assert list(map(tuple, sorted_events.tolist())) == sorted(set(map(tuple, events.tolist())))
