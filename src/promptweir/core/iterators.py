"""Split an iterable into bounded batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from promptweir.core.errors import DataError

T = TypeVar("T")


def create_batches(
    items: Iterable[T], batch_size: int, get_size: Callable[[T], int] = lambda _: 1
) -> Iterator[list[T]]:
    """A batch ends when the sizes of its items reach `batch_size`.

    If `items` raises `DataError`, the items before the error are yielded first.
    """
    batch: list[T] = []
    total_size, read_error = 0, None
    try:
        for item in items:
            batch.append(item)
            if (total_size := total_size + get_size(item)) >= batch_size:
                yield batch
                batch, total_size = [], 0
    except DataError as error:
        read_error = error
    if batch:
        yield batch
    if read_error:
        raise read_error
