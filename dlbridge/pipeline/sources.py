"""What the pipeline needs to know of a source, whatever library it comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

STEP_BYTES = 2**20
"""About how much is read at once, where that is ours to choose."""
STEP_ROWS = 8192
"""The same, where the size of a row is not known, or no batch size is given."""


class Layout(NamedTuple):
    """How to read some rows of a source without the rest."""

    sizes: Sequence[int]
    """The rows in each group, such as a row group of Parquet, that can be opened by itself."""
    read: Callable[[int, int, int], Iterable[Any]]
    """The blocks of a group, given its number and the first and the end of the rows wanted."""
    grain: int = 0
    """If not 0, `read` gives exactly the rows wanted, and is best asked for multiples of this many.
    If 0, it gives the whole group."""
    row_bytes: int | None = None
    """The size of a row, if that is known without reading one."""
    identity: Callable[[], bytes] | None = None
    """Bytes that tell this source from others, if there is a better way than to sample rows."""
    strands: int = 8
    """How many groups may be open at once, to mix their rows."""


@dataclass(frozen=True)
class Source:
    blocks: Callable[[], Iterable[Any]]
    """Starts a pass. A block is a table, an array, or a container of arrays."""
    rows: Callable[[], int | None] = lambda: None
    """The total, where it is known without reading the data."""
    layout: Callable[[], Layout] | None = None
    once: bool = False
    """Whether a pass uses it up."""
    ready_made: bool = False
    """Whether the blocks are the user's own batches."""
    refilled: bool = False
    """Whether the user may fill a block's memory again for the next."""
    in_memory: bool = False
    """Whether it is one block that is there already."""
    has_large_blocks: bool = True


def whole_batches(rows: int, batch_size: int | None) -> int:
    """About `rows`, so that no batch lies across two blocks."""
    return STEP_ROWS if batch_size is None else batch_size * max(1, -(-rows // batch_size))


def sliced(rows: int, read: Callable[[int, int], Any], step: int, grain: int = 1) -> Source:
    """A source from which any range of rows can be read as one block."""

    def between(group: int, start: int, stop: int) -> Iterable[Any]:
        return (read(first, min(stop, first + step)) for first in range(start, stop, step))

    return Source(
        lambda: between(0, 0, rows),
        lambda: rows,
        lambda: Layout([rows], between, grain),
        has_large_blocks=False,
    )
