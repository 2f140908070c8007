"""The functions of dlbridge.h, on the CPU. These also run under the sanitizers."""

import array
import tracemalloc

import numpy as np
import pytest

import dlbridge as dl
from tests.native.builds import (
    CAST,
    CONTIGUOUS,
    CPU,
    FLOAT32,
    NO_COPY,
    SCALAR,
    WRITABLE,
    Held,
    borrow,
    probe,
)
from tests.support import aligned, read_only
from tests.support.producers import Producer

torch = pytest.importorskip("torch")
pa = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.usefixtures("no_leaks")
VALUES = np.arange(6, dtype="f4")


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (np.copy, np.ndarray),
        (torch.tensor, torch.Tensor),
        (lambda a: pa.array(a.tolist(), pa.float32()), pa.Array),
        (lambda a: dl.asarray(a, copy=True), dl.Tensor),
        (lambda a: array.array("f", a), np.ndarray),
    ],
)
def test_an_array_is_shared_and_the_answer_is_in_its_framework(make, kind):
    source = make(VALUES)
    with dl.audit(strict=True):
        x = borrow(source, CONTIGUOUS | NO_COPY, FLOAT32, CPU, 1)
        y = x.empty(6)
        y.view()[:] = 2 * x.view()
        written, result = y.view(), y.give()
    assert (x.shape, x.strides, x.stream, x.device) == ([6], [1], 0, (CPU, 0))
    assert dl.shares_memory(source, x.view()) and dl.shares_memory(result, written)
    assert isinstance(result, kind) and np.array_equal(result, 2 * VALUES)


@pytest.mark.parametrize(
    ("source", "flags", "reasons"),
    [
        (lambda: (-1j * torch.tensor(VALUES)).conj().imag, 0, ("lazy_view",)),
        (lambda: VALUES.astype(">f4"), 0, ("byte_order",)),
        (lambda: aligned(VALUES, offset=1), 0, ("alignment",)),
        (lambda: pa.chunked_array([VALUES[:2], VALUES[2:]]), 0, ("chunked",)),
        (lambda: VALUES[::-1].copy()[::-1], CONTIGUOUS, ("layout",)),
        (lambda: torch.arange(6), CAST, ("dtype",)),
    ],
)
def test_a_copy_has_the_right_values_and_is_logged_or_forbidden(source, flags, reasons):
    with dl.audit() as log:
        x = borrow(source(), flags, FLOAT32)
    assert x.strides == [1] and np.array_equal(x.view(), VALUES)
    assert [copy.reasons for copy in log.copies] == [reasons]
    for stricter in (NO_COPY, WRITABLE):
        with pytest.raises(dl.CopyRequiredError, match="this native function cannot") as refusal:
            borrow(source(), flags | stricter, FLOAT32)
        assert reasons[0] in refusal.value.reasons


def test_strides_are_passed_on():
    x = borrow(np.broadcast_to(VALUES[::-2], (2, 3)))
    assert x.strides == [0, -2] and x.view().tolist() == [[5, 3, 1]] * 2


@pytest.mark.parametrize(
    ("source", "keywords", "error", "message"),
    [
        (np.ones(2), {"dtype": FLOAT32}, TypeError, r"takes float32, not float64\[2\]"),
        (np.ones(2), {"ndim": 2}, ValueError, r"2 axes, not float64\[2\]"),
        (np.ones(2), {"ndim": SCALAR}, ValueError, "0 axes"),
        (np.array([300]), {"dtype": (1, 8, 1), "flags": CAST}, OverflowError, "300"),
        (np.array([1j]), {"dtype": FLOAT32, "flags": CAST}, TypeError, "imaginary"),
        (np.ma.array([1.0]), {}, TypeError, "masked"),
        (pa.array([1, None]), {}, TypeError, "nulls"),
        (pa.table({"x": [1]}), {}, TypeError, "a table"),
        (torch.eye(2).to_sparse(), {}, TypeError, "sparse"),
        ([np.ones(2)], {}, TypeError, "takes an array, not a list"),
        (None, {}, TypeError, "takes an array"),
        (np.ones(2), {"flags": 1 << 20}, ValueError, "dlb_spec"),
        (np.ones(2), {"dtype": (2, 32, 0)}, ValueError, "dlb_spec"),
    ],
)
def test_refusals(source, keywords, error, message):
    with pytest.raises(error, match=message) as refusal:
        borrow(source, **keywords)
    assert isinstance(refusal.value, dl.BridgeError)


@pytest.mark.parametrize("kind", [torch.nn.Parameter, type("Own", (torch.nn.Parameter,), {})])
@pytest.mark.parametrize("flags", [0, WRITABLE])
def test_a_tensor_that_requires_grad_is_taken_only_while_gradients_are_off(kind, flags):
    weight = kind(torch.ones(2))
    with pytest.raises(dl.BridgeError, match=r"requires grad.*dl\.wrap"):
        borrow(weight, flags)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert borrow(weight, flags).address == weight.data_ptr()
            with pytest.raises(dl.BridgeError, match="requires grad"):
                dl.to(weight, "numpy")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_not_dropped():
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2, requires_grad=True), torch.ones(2))
        with torch.no_grad(), pytest.raises(dl.BridgeError, match=r"dl\.wrap"):
            borrow(dual)


def test_autograd_knows_of_a_write():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * x).sum()
    borrow(x)
    loss.backward(retain_graph=True)
    borrow(x, WRITABLE).view()[:] = 5
    assert x.tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_refusal_is_no_write():
    x = torch.ones(2)
    with pytest.raises(TypeError):
        borrow(x, WRITABLE, (2, 64, 1))
    with pytest.raises(dl.BridgeError):
        dl.copy_into(x, np.ones(3))
    assert x._version == 0


@pytest.mark.parametrize("x", [np.ones(4)[None], np.ones(4)[:, None], np.ones((1, 4))[::-1]])
def test_a_contiguous_array_has_the_usual_strides(x):
    assert borrow(x, CONTIGUOUS).strides == [x.shape[1], 1]


def test_a_tape_knows_of_a_write():
    weight, x = dl.asarray([1.0]), np.ones(1)
    with dl.GradientTape() as tape:
        tape.watch(weight)
        with pytest.raises(dl.BridgeError, match="Tape"):
            borrow(weight)
        y = weight * dl.asarray(x)
    borrow(x, WRITABLE).view("float64")[:] = 5
    with pytest.raises(dl.BridgeError, match="written|overwr|changed|modified"):
        tape.gradient(y, weight)


@pytest.mark.parametrize(
    "source",
    [
        read_only(VALUES),
        pa.array([1.0]),
        memoryview(b"1234"),
        torch.ones(1).expand(2),
        np.float32(1),
    ],
)
def test_what_must_not_be_written_to_is_refused(source):
    with pytest.raises(dl.CopyRequiredError, match="cannot write to"):
        borrow(source, WRITABLE)


def test_a_write_to_a_copy_on_write_tensor_leaves_the_other_side():
    column = pa.array([1.0, 2.0], pa.float32())
    t = dl.to(column, "torch")
    was_shared = dl.shares_memory(t, column)
    assert borrow(t).view().tolist() == [1, 2] and dl.shares_memory(t, column) == was_shared
    borrow(t, WRITABLE).view()[:] = 5
    assert (t.tolist(), column.to_pylist()) == ([5, 5], [1, 2])


def test_a_borrowed_array_outlives_its_source_and_is_released_once_on_any_thread():
    producer, t = Producer(), torch.tensor(VALUES)
    x, y = borrow(producer), borrow(t)
    t.untyped_storage().resize_(0)
    assert producer.deleted == 0 and np.array_equal(y.view(), VALUES)
    for held in (x, x, y):
        probe().release_on_a_new_thread(held.capsule)
        assert producer.deleted == 1
    for call in (x.give, lambda: x.empty(1)):
        with pytest.raises(dl.BridgeError, match="had released"):
            call()


def test_a_borrowed_array_can_be_returned():
    t = torch.tensor(VALUES)
    assert borrow(t).give().data_ptr() == t.data_ptr()


@pytest.mark.parametrize(
    ("like", "flags", "shares"),
    [
        (None, 0, True),
        (torch.ones(1), 0, True),
        (pa.array([1]), 0, False),
        (pa.array([1]), NO_COPY, True),
    ],
)
def test_memory_of_the_extensions_own(like, flags, shares):
    memory, before = VALUES.copy(), probe().deletions()
    example = None if like is None else borrow(like).capsule
    result = Held(probe().adopt(example, memory.ctypes.data, 6, flags)).give()
    assert np.array_equal(result, VALUES) and dl.shares_memory(result, memory) == shares
    assert probe().deletions() == before + (not shares)
    del result
    assert probe().deletions() == before + 1


def test_a_failure_leaks_nothing():
    before, x = probe().deletions(), borrow(pa.array([1]))
    with pytest.raises(ValueError, match="malformed"):
        probe().adopt(None, VALUES.ctypes.data, -1, 0)
    assert probe().deletions() == before + 1
    with pytest.raises(ValueError, match="malformed"):
        x.empty(-1)
    with pytest.raises(MemoryError):
        x.empty(2**50)
    with pytest.raises(TypeError, match="has no complex64"):
        x.empty(1, (5, 64, 1)).give()


@pytest.mark.parametrize("x", [torch.ones(2, 2), dl.asarray([1.0])], ids=["torch", "Tensor"])
def test_borrowing_allocates_nothing(x):
    def peak(call):
        call(x)
        tracemalloc.start()
        call(x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(probe().touch) == peak(callable)
