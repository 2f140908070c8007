"""On the stand-in driver, whose streams run only when something waits for them."""

import numpy as np

import dlbridge as dl
from tests.support.cuda import on_stand_in


@on_stand_in
def test_host_callee_waits_for_the_callers_stream_and_results_return_to_its_device(gpu):
    seen = []
    square = dl.wrap(
        lambda x: seen.append(x.copy()) or x * x, "numpy", vjp=lambda g, y, x: 2 * g * x
    )
    with dl.Stream("cuda") as stream:
        x = dl.asarray(np.zeros(4, np.float32), device="cuda")
        gpu.fill(x.data_ptr, 0x40, x.nbytes, stream.handle)
        with dl.audit() as log, dl.GradientTape() as tape:
            tape.watch(x)
            y = square(x)
        gradient = tape.gradient(y, x, dl.asarray(np.ones(4, np.float32), device="cuda"))
        expected = np.full(16, 0x40, np.uint8).view(np.float32)
        assert y.device == gradient.device == x.device
        assert [copy.reasons for copy in log.copies] == [("device",)] * 2
        np.testing.assert_array_equal(seen[0], expected)
        np.testing.assert_array_equal(dl.to(gradient, "numpy"), 2 * expected)
