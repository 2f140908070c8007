"""Batches for a device, on the stand-in driver."""

import numpy as np
import pytest

import dlbridge as dl
from tests.support.cuda import on_stand_in
from tests.support.gpu_library import SIZE, Library


def seen_by_a_library(gpu):
    consumer = Library(gpu, "consumer")
    rows = np.repeat(np.arange(6, dtype=np.uint8), SIZE)
    halves = [{"x": half} for half in np.split(rows, 12)]
    waits = gpu.counts.host_waits
    with dl.audit() as log:
        found = list(dl.pipeline.batches(halves, "consumer", batch_size=SIZE, device="cuda"))
    assert gpu.counts.host_waits == waits
    assert [copy.reasons for copy in log.copies] == [("device", "chunked")] * 6, log
    return [consumer.sees(batch["x"]) for batch in found]


@on_stand_in
def test_the_consumers_stream_waits_and_the_host_does_not(gpu):
    assert seen_by_a_library(gpu) == [[value] for value in range(6)]

    values = np.arange(10, dtype=np.float32)
    for device in ("cuda:1", "cuda_host"):
        found = list(dl.pipeline.batches(values, "dlbridge", batch_size=4, device=device))
        assert all(batch.device == device for batch in found)
        assert np.concatenate(dl.to(found, "numpy")).tolist() == values.tolist()

    there = dl.asarray(values, device="cuda")
    found = list(dl.pipeline.batches(there, "dlbridge", batch_size=4, copy=False))
    assert found[1].data_ptr == there.data_ptr + 16
    assert dl.to(found[2], "numpy").tolist() == [8, 9]
    own = next(dl.pipeline.batches(there, "dlbridge", batch_size=4))
    assert own.data_ptr != there.data_ptr and dl.to(own, "numpy").tolist() == [0, 1, 2, 3]
    with pytest.raises(dl.BridgeError, match="several arrays on a device"):
        list(dl.pipeline.batches([{"x": there}] * 2, batch_size=4))


@on_stand_in(STAND_IN_IGNORE_WAITS="1")
def test_the_transfer_is_on_a_side_stream(gpu):
    assert seen_by_a_library(gpu) != [[value] for value in range(6)]
