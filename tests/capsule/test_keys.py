"""What the core remembers of one object is not taken for another's."""

import numpy as np

import dlbridge as dl
from tests.support.producers import Producer


def test_classes_that_equal_each_other_are_told_apart():
    class ByName(type):
        def __eq__(cls, other):
            return isinstance(other, ByName) and cls.__name__ == other.__name__

        def __hash__(cls):
            return hash(cls.__name__)

    word, rows = ByName("Item", (str,), {})(), ByName("Item", (list,), {})([np.ones(1)])
    assert isinstance(dl.to([np.ones(1), word, rows], "dlbridge")[2][0], dl.Tensor)


def test_an_offset_into_one_buffer_is_not_another_buffer():
    """On Metal, `data` is a handle, and the next handle may be just that many bytes away."""

    class Buffer(Producer):
        def __dlpack__(self, *, dl_device=None, **_):
            return self.capsule() if dl_device is None else self.memory[:2].__dlpack__()

    first = Buffer((2,), device=(8, 0), memory=np.full(2, 1, "f4"), data=4096, byte_offset=256)
    second = Buffer((2,), device=(8, 0), memory=np.full(2, 2, "f4"), data=4096 + 256)
    copies = dl.to([dl.from_dlpack(first), dl.from_dlpack(second)], "numpy")
    assert [copy.tolist() for copy in copies] == [[1, 1], [2, 2]]
