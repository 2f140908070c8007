"""Arrays of more than 2**31 elements, and the storage behind large copies."""

import os
import sys

import numpy as np
import pytest

import dlbridge as dl

SIDE = 46_341  # the first whose square passes 2**31


@pytest.fixture(scope="module")
def huge():
    """Zeros that were never touched take no memory; only the copies do."""
    if os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 12 << 30:
        pytest.skip("needs 12 GB of memory")
    array = np.zeros((SIDE, SIDE), np.uint8)
    array[-1, -3:], array[-2, 5], array[7, -1] = (1, 2, 3), 4, 5
    return array


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("view", "dtype"),
    [
        (np.transpose, None),
        (lambda a: a.ravel()[::-1], None),
        (lambda a: a.reshape(-1, 3)[:, ::-1], None),
        (lambda a: a, "int8"),
    ],
    ids=["transposed", "reversed", "channels", "cast"],
)
def test_more_than_two_billion_elements(huge, view, dtype):
    source = view(huge)
    result = dl.to(source, "numpy", copy=True, dtype=dtype)
    words = result.ravel()[: result.size // 8 * 8].view(np.uint64)  # searched eight at a time
    starts = [*(8 * np.flatnonzero(words)), result.size // 8 * 8]
    marks = [
        i for start in starts for i in range(start, min(start + 8, result.size)) if result.flat[i]
    ]
    assert result.size > 2**31 and sorted(result.flat[marks]) == [1, 2, 3, 4, 5]
    assert np.array_equal(source[np.unravel_index(marks, result.shape)], result.flat[marks])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_freed_large_block_is_reused_and_the_cache_is_bounded(no_leaks):
    def resident():
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    source = np.ones(40 << 20, np.uint8)
    assert len({dl.asarray(source, copy=True).data_ptr for _ in range(3)}) == 1
    before = resident()
    kept = [dl.asarray(source, copy=True) for _ in range(10)]
    assert resident() - before > 300 << 20
    del kept
    assert resident() - before < 128 << 20
