"""Selection of the pending items to delete when the queue exceeds its capacity."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable
from operator import itemgetter

from promptweir.store.item_rows import ColumnValues

_CAPACITY_WEIGHT_BY_REASON: dict[Hashable, int] = {"unsure": 8, "sample_allowed": 1, "sample_blocked": 1}


def select_evicted_ids(rows: list[ColumnValues], eviction_count: int) -> set[str]:
    """Return the ids of `eviction_count` rows, taken from the largest source, then reason, then hour.

    Within an hour, the older half is retained and the lowest priorities in the newer half are evicted. A traffic
    burst therefore mostly evicts its own items.
    """
    evicted_ids: set[str] = set()
    for source_rows, source_count in _allocate_evictions(rows, eviction_count, itemgetter("source")):
        for reason_rows, reason_count in _allocate_evictions(source_rows, source_count, itemgetter("reason")):
            for hour_rows, hour_count in _allocate_evictions(reason_rows, reason_count, _get_arrival_hour):
                retained_count = min(len(hour_rows) // 2, len(hour_rows) - hour_count)
                newer_rows = sorted(hour_rows, key=itemgetter("first_seen"))[retained_count:]
                evicted_ids.update(row["id"] for row in heapq.nsmallest(hour_count, newer_rows, itemgetter("priority")))
    return evicted_ids


def _get_arrival_hour(row: ColumnValues) -> int:
    return int(row["first_seen"] // 3600)


def _allocate_evictions(
    rows: list[ColumnValues], eviction_count: int, get_group_key: Callable[[ColumnValues], Hashable]
) -> list[tuple[list[ColumnValues], int]]:
    """Group `rows`, and assign each eviction to the group that is then largest relative to its weight.

    Returns each affected group with its eviction count.
    """
    if eviction_count <= 0:
        return []
    groups: dict[Hashable, list[ColumnValues]] = defaultdict(list)
    for row in rows:
        groups[get_group_key(row)].append(row)
    weighted_sizes = (
        ((size + 1) / _CAPACITY_WEIGHT_BY_REASON.get(key, 1), -group_index, key)
        for group_index, (key, group) in enumerate(groups.items())
        for size in range(max(0, len(group) - eviction_count), len(group))
    )
    evicted_keys = [key for *_, key in heapq.nlargest(eviction_count, weighted_sizes)]
    return [(groups[key], evicted_keys.count(key)) for key in set(evicted_keys)]
