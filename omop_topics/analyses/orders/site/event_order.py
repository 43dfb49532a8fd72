"""Sorting and deduplication of events by admission, time and item."""

import numpy as np

from omop_topics.analyses.orders.site.timelines import IntegerArray


def sort_events(
    admission: IntegerArray, item: IntegerArray, time: IntegerArray, admission_count: int
) -> tuple[IntegerArray, IntegerArray, IntegerArray]:
    """Return the `starts`, `item` and `time` of Timelines, without duplicate events."""
    min_time = int(time.min(initial=0))
    time_range, item_range = int(time.max(initial=0)) - min_time + 1, int(item.max(initial=0)) + 1
    # Sorting one packed key is over 10 times as fast as np.lexsort.
    keys = np.ravel_multi_index((admission, time - min_time, item), (admission_count + 1, time_range, item_range))
    keys.sort()
    is_distinct = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_distinct[1:])
    keys = keys[is_distinct]
    starts = np.searchsorted(keys, np.arange(admission_count + 1) * (time_range * item_range))
    sorted_item = (keys % item_range).astype(np.int32)
    keys //= item_range
    keys %= time_range
    return starts, sorted_item, keys.astype(np.int32) + np.int32(min_time)
