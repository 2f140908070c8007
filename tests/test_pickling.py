import copy
import pickle

import numpy as np
import pytest

import dlbridge as dl
from dlbridge import dtypes, pickling
from tests.support import ROOT, aligned, read_only

pytestmark = pytest.mark.usefixtures("no_leaks")
FLOAT32 = 2 | 32 << 8 | 1 << 16


def values(tensor):
    return dl.to(tensor, "numpy").tolist()


def out_of_band(tensor):
    buffers = []
    return pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3),
        np.arange(6.0).reshape(2, 3).T[::-1],
        np.array(1j),
        np.zeros((0, 2)),
    ],
    ids=["plain", "strided", "0-d", "empty"],
)
def test_in_band_gives_aligned_memory_of_its_own(array, protocol):
    back = pickle.loads(pickle.dumps(dl.asarray(read_only(array)), protocol))
    assert (back.shape, back.dtype, values(back)) == (array.shape, array.dtype, array.tolist())
    assert back.data_ptr % 64 == 0 and not back.readonly and not dl.shares_memory(back, array)


def test_every_dtype():
    for dtype in dtypes.BY_NAME.values():
        raw = aligned(np.arange(64) % 2, "uint8")
        tensor = dl.from_pointer(raw.ctypes.data, (3,), dtype, owner=raw)
        back = pickle.loads(pickle.dumps(tensor))
        assert (back.dtype, back.shape, back.nbytes) == (dtype, (3,), tensor.nbytes)
        assert dtype._numpy is None or str(values(back)) == str(values(tensor))


@pytest.mark.parametrize("protect", [False, True])
def test_out_of_band_is_shared(protect):
    array = np.arange(10_000, dtype=np.float32)
    data, buffers = out_of_band(dl.asarray(read_only(array) if protect else array))
    back = pickle.loads(data, buffers=buffers)
    assert len(data) < 200 and (back.data_ptr, back.readonly) == (array.ctypes.data, protect)
    del array, buffers
    assert values(back)[-1] == 9999


def test_a_read_only_buffer_stays_protected():
    pytest.importorskip("torch")
    data, (buffer,) = out_of_band(dl.asarray([1.0, 2.0]))
    back = pickle.loads(data, buffers=[memoryview(bytes(buffer))])
    assert back.readonly and dl.to(back, "torch").add_(1)[0] == 2 and back.tolist() == [1, 2]


def test_a_deep_copy_is_independent():
    tensor = dl.asarray([1, 2])
    twin = copy.deepcopy(tensor)
    assert values(twin) == [1, 2] and not dl.shares_memory(twin, tensor)


def test_format_1_can_still_be_read():
    stored = pickle.loads((ROOT / "tests/format_1.pickle").read_bytes())
    assert {str(tensor.dtype): values(tensor) for tensor in stored} == {
        "float32": [[0, 1, 2], [3, 4, 5]],
        "bfloat16": [1.5, -2],
        "bool": True,
        "uint4": [1, 2, 3],
    }


def test_the_other_byte_order():
    data = np.array([1, 2], np.dtype("f4").newbyteorder()).tobytes()
    assert values(pickling.load(1, FLOAT32, (2,), False, not np.little_endian, data)) == [1, 2]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ((2, FLOAT32, (1,), False, True, bytes(4)), "format 2.*Upgrade"),
        ((1, FLOAT32, (2,), False, True, bytes(4)), "does not fill 4 bytes"),
        ((1, FLOAT32, (-1,), False, True, bytes(4)), "damaged"),
        ((1, -1, (1,), False, True, bytes(4)), "no dtype"),
        ((1, FLOAT32, (1,), False, True, "text"), "damaged"),
        ((1, FLOAT32), "damaged"),
    ],
)
def test_damage_is_an_error(state, message):
    with pytest.raises(dl.BridgeError, match=message):
        pickling.load(*state)
