"""Loans and copy-on-write, which write to PyTorch's private fields, and the fallbacks for them."""

import contextlib
import copy
import gc
import io
import os
import threading
import weakref

import numpy as np
import pytest

import dlbridge as dl
from tests.support import read_only, run_python
from tests.support.producers import Producer

torch = pytest.importorskip("torch")
pa = pytest.importorskip("pyarrow")

HAS_LOANS, HAS_GUARDS = dl.frameworks.framework_named("torch").internals().values()
guards = pytest.mark.skipif(not HAS_GUARDS, reason="this PyTorch has no hook for copy-on-write")
Own = type("Own", (torch.Tensor,), {})
N = 4096


@pytest.fixture(autouse=True)
def _no_loan_is_left(no_leaks):
    before = dl._capsule.torch_loans()
    yield
    if dl._capsule.torch_loans() > before:
        gc.collect()
    assert dl._capsule.torch_loans() <= before


def scribble():
    return [torch.full((N,), -1.0) for _ in range(16)]


def test_the_tested_versions_pass_the_self_test():
    assert HAS_LOANS and (torch.__version__ >= "2.13") == HAS_GUARDS


SOURCES = {
    "its own": lambda: torch.full((N,), 7.0),
    "a subclass": lambda: torch.full((N,), 7.0).as_subclass(Own),
    "a view": lambda: torch.full((2, N), 7.0)[1],
    "from NumPy": lambda: torch.from_numpy(np.full(N, 7, "f4")),
    "from a buffer": lambda: torch.frombuffer(bytearray(np.full(N, 7, "f4")), dtype=torch.float32),
}
FREES = {
    "share_memory_": lambda t: t.share_memory_(),
    "resize_": lambda t: t.resize_(64 * N),
    "resize_ of the storage": lambda t: t.untyped_storage().resize_(0),
    "out=": lambda t: torch.ones(64 * N, out=t.resize_(0)),
    "set_": lambda t: t.set_(),
    ".data": lambda t: setattr(t, "data", torch.zeros(2)),
}


@pytest.mark.parametrize("target", ["numpy", "pyarrow"])
@pytest.mark.parametrize("free", FREES)
@pytest.mark.parametrize("source", SOURCES)
def test_no_call_on_the_source_frees_a_consumers_memory(source, free, target):
    t = SOURCES[source]()
    y = dl.to(t, target, copy=False)
    with contextlib.suppress(*[RuntimeError] * (not t.untyped_storage().resizable())):
        FREES[free](t)
    del t
    assert scribble() and (np.asarray(y) == 7).all()


def test_a_tensor_that_is_sent_to_a_process_leaves_its_consumer_the_values():
    printed = run_python("""
        import torch, torch.multiprocessing as mp
        t, queue = torch.full((100_000,), 7.0), mp.get_context("fork").SimpleQueue()
        a = dl.to(t, "numpy")
        queue.put(t)
        others = [torch.zeros(100_000) for _ in range(20)]
        again = dl.to(t, "numpy")
        t += 1
        print(t.is_shared(), np.unique(a), np.unique(again))
    """)
    assert printed == "True [7.] [8.]"


@pytest.mark.parametrize("order", ["tensor first", "consumer first"])
@pytest.mark.parametrize("guarded", [False, True])
def test_the_deleter_runs_once_after_both_have_let_go(order, guarded):
    producer = Producer()
    t = dl.to(dl.to(producer, "dlbridge", writable=False) if guarded else producer, "torch")
    held = [t, dl.to(t, "numpy")][:: 1 if order == "tensor first" else -1]
    del t, held[0]
    assert producer.deleted == 0 or (guarded and not HAS_GUARDS)
    del held[0]
    assert producer.deleted == 1


def test_slices_of_one_storage_share_a_loan():
    whole = np.arange(8, dtype="u1")
    storage, alive = torch.from_numpy(whole).untyped_storage(), weakref.ref(whole)
    halves = [torch.empty(0, dtype=torch.uint8).set_(storage[n : n + 4]) for n in (0, 4)]
    arrays = dl.to(halves, "numpy")
    del whole, storage, halves
    assert [a.tolist() for a in arrays] == [[0, 1, 2, 3], [4, 5, 6, 7]] and alive() is not None
    del arrays
    assert alive() is None


def test_many_loans_at_once():
    tensors = [torch.full((1,), n) for n in range(5000)]
    arrays = dl.to(tensors, "numpy")
    del tensors[::2]
    assert np.concatenate(arrays).tolist() == list(range(5000))


WRITES = {
    "add_": lambda t: t.add_(1),
    "an item": lambda t: t.__setitem__(slice(None), 8),
    "a view": lambda t: t.view(2, -1).T.add_(1),
    "out=": lambda t: torch.add(t, 1, out=t),
    "copy_": lambda t: t.copy_(t + 1),
    ".data": lambda t: t.data.add_(1),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "index_put_": lambda t: t.index_put_((torch.arange(N),), torch.tensor(1.0), accumulate=True),
    "its storage": lambda t: t.untyped_storage().copy_((t + 1).untyped_storage()),
    ".numpy()": lambda t: t.numpy().fill(8),
    "__dlpack__": lambda t: np.from_dlpack(t).fill(8),
    "dl.to": lambda t: dl.to(t, "numpy").fill(8),
    "a Tensor": lambda t: dl.asarray(t).__iadd__(1),
    "copy_into": lambda t: dl.copy_into(t, np.full(N, 8)),
    "shared memory": lambda t: t.share_memory_().add_(1),
    "an optimiser": lambda t: step(torch.nn.Parameter(t)),
}


def step(weight):
    weight.grad = -torch.ones(N)
    torch.optim.SGD([weight], lr=1).step()


def pair(direction):
    """A tensor and an Arrow array of sevens, on one memory where there is copy-on-write."""
    if direction == "to PyTorch":
        column = pa.array([7.0] * N, pa.float32())
        t = dl.to(column, "torch")
    else:
        t = torch.full((N,), 7.0)
        column = dl.to(t, "pyarrow")
    assert dl.shares_memory(t, column) == HAS_GUARDS
    return t, column


directions = pytest.mark.parametrize("direction", ["to PyTorch", "from PyTorch"])


@directions
@pytest.mark.parametrize("write", WRITES)
def test_a_write_changes_the_tensor_and_its_views_alone(direction, write):
    t, column = pair(direction)
    view = t[1:3]
    WRITES[write](t)
    assert (t == 8).all() and view.tolist() == [8, 8] and (np.asarray(column) == 7).all()


LOOKS = {
    "explain": lambda t: [dl.explain({"t": t, "none": t[:0]}, to) for to in ("numpy", "pyarrow")],
    "a subclass": lambda t: dl.explain(t.as_subclass(Own), "numpy"),
    "shares_memory": lambda t: dl.shares_memory(torch.nn.Parameter(t), t[:1]),
    "a copy": lambda t: dl.to(t, "numpy", copy=True),
    "a cast": lambda t: dl.to(t, "numpy", dtype="float64"),
    "at home": lambda t: dl.to(t, "torch", contiguous=True, writable=True, device="cpu"),
    "to an immutable array": lambda t: dl.to(t[16:], "pyarrow"),
    "copy_into, from it": lambda t: dl.copy_into(np.ones(N), t),
    "collate": lambda t: dl.pipeline.collate()([t]),
    "share": dl.share,
    "PyTorch's reads": lambda t: ((t + 1).sum(), t @ t, t.clone(), t.tolist(), repr(t)),
}


@guards
@directions
@pytest.mark.parametrize("look", LOOKS)
def test_looking_sets_off_no_copy(direction, look):
    t, column = pair(direction)
    LOOKS[look](t)
    assert dl.shares_memory(t, column)


@guards
@directions
def test_the_copy_before_a_mutable_alias_is_explained_logged_and_can_be_forbidden(direction):
    t, column = pair(direction)
    plan = dl.explain(t, "numpy")
    assert (plan.reasons, plan.nbytes) == (("immutable",), 4 * N) and "copy-on-write" in str(plan)
    with pytest.raises(dl.CopyRequiredError, match="memory of its own"):
        dl.to(t, "numpy", copy=False)
    with dl.audit() as log:
        a, b = dl.to([t, t[1:]], "numpy")
    assert [(c.reasons, c.nbytes) for c in log.copies] == [(("immutable",), 4 * N)]
    t += 1
    assert a[1] == b[0] == 8 and not dl.shares_memory(a, column)


@guards
def test_a_source_keeps_its_memory_if_the_immutable_array_has_gone():
    t = torch.zeros(N)
    address = t.data_ptr()
    for value in range(3):
        assert dl.to(t, "pyarrow").buffers()[1].address == address
        assert t.add_(1)[0] == value + 1 and t.data_ptr() == address


@guards
def test_a_refilled_buffer_keeps_one_old_block_at_most():
    t, columns = torch.zeros(N), []
    with dl.audit() as log:
        for value in range(4):
            columns.append(dl.to(t.fill_(value), "pyarrow"))
    assert [column[0].as_py() for column in columns] == [0, 1, 2, 3] and len(log.copies) == 3


ALIASES = {
    ".numpy()": lambda t: t.numpy(),
    "a view's .numpy()": lambda t: t[:].numpy(),
    "np.from_dlpack": np.from_dlpack,
    "dl.to": lambda t: dl.to(t, "numpy"),
    "dl.to of a view": lambda t: dl.to(t.detach(), "numpy"),
}


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[16:]], ids=["itself", "a view"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_source_with_another_alias_is_copied_and_keeps_that_alias(alias, view):
    t = torch.zeros(N)
    a = ALIASES[alias](t)
    assert dl.explain(view(t), "pyarrow").reasons == ("immutable",)
    column = dl.to(view(t), "pyarrow")
    a += 1
    t += 1
    assert (a[-1], t[-1], column[-1].as_py()) == (2, 2, 0)


@guards
def test_a_state_dict_and_the_views_of_one_storage_are_shared():
    layer, whole = torch.nn.Linear(4, 4), torch.zeros(2, N)
    for x in (layer.state_dict(), [whole, whole[0], whole[1]]):
        assert str(dl.explain(x, "pyarrow")).count("shared") == len(x)
        with dl.audit(strict=True):
            dl.to(x, "pyarrow")


def test_what_a_write_would_copy_far_too_much_of_is_copied_at_once():
    large = torch.zeros(2**20)
    assert dl.explain(large[:4], "pyarrow").reasons == ("immutable",)
    assert dl.explain(read_only(large.numpy())[:: 2**18], "torch").reasons == ("read_only",)


def test_tied_weights_stay_tied_through_a_write():
    weights = read_only(np.zeros(4))
    first, second = dl.to([weights, weights[:]], "torch")
    assert first.add_(1) is second and not weights.any()


def test_read_only_memory_that_may_change_does_not_become_immutable_by_way_of_pytorch():
    a = np.zeros(N, "f4")
    column = dl.to(dl.to(read_only(a), "torch"), "pyarrow")
    a += 1
    assert not np.asarray(column).any()


@directions
def test_saving_copying_and_resizing(direction):
    t, column = pair(direction)
    torch.save(t, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded == 7).all() and (copy.deepcopy(t) == 7).all()
    t, column = pair("from PyTorch")
    t.resize_(2 * N).fill_(1)
    assert dl.to(t, "pyarrow")[0].as_py() == 1 and t.add_(1)[0] == 2 and column[0].as_py() == 7


@directions
def test_threads_that_write_and_read_at_once(direction):
    def write(part):
        start.wait()
        part.add_(1)

    def read(part):
        start.wait()
        sums.append(int(dl.to(part, "numpy", copy=True).sum() + part.sum()))

    for _ in range(40):
        (t, column), start, sums = pair(direction), threading.Barrier(4), []
        jobs = zip((write, write, read, read), t.chunk(4), strict=True)
        threads = [threading.Thread(target=job, args=(part,)) for job, part in jobs]
        for thread in threads:
            thread.start()
        assert (np.asarray(column) == 7).all()
        del column
        for thread in threads:
            thread.join()
        assert t.tolist() == [8] * (N // 2) + [7] * (N // 2) and sums == [14 * N // 4] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_fork_while_threads_borrow_and_copy():
    printed = run_python("""
        import os, signal, threading, warnings, torch
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        frozen, stop = np.frombuffer(bytes(1 << 20), "f4"), []

        def work():
            while not stop:
                dl.to(dl.to(frozen, "torch").add_(1), "numpy")

        threads = [threading.Thread(target=work) for _ in range(2)]
        [thread.start() for thread in threads]
        t, statuses = dl.to(frozen, "torch"), set()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                is_right = dl.to(t.add_(1), "numpy")[0] == 1 and not frozen.any()
                del t
                os._exit(not is_right)
            statuses.add(os.waitpid(child, 0)[1])
        stop.append(True)
        [thread.join() for thread in threads]
        print(statuses, int(t.sum()))
    """)
    assert printed == "{0} 0"


@pytest.mark.parametrize(
    "spoil",
    [
        "torch.__version__ = '2.99.0'",
        "torch.__version__ = '2.13.0.dev20260101'",
        "torch.Tensor._lazy_clone = torch.Tensor.clone",
        "torch.UntypedStorage.resize_ = None",
    ],
    ids=["a later version", "a nightly", "a failed probe", "a failed self-test"],
)
def test_the_fallback_holds_the_storage_and_copies(spoil):
    printed = run_python(f"""
        import pytest, torch, pyarrow as pa
        resize = torch.UntypedStorage.resize_
        {spoil}
        assert not any(dl.frameworks.framework_named("torch").internals().values())
        for kind in (torch.Tensor, type("Own", (torch.Tensor,), {{}})):
            t = torch.ones(4, dtype=torch.bfloat16).as_subclass(kind)
            dl.explain(t, "numpy"), dl.to(t, "numpy", copy=True), dl.copy_into(t, np.ones(4))
            assert t.untyped_storage().resizable()
            a = dl.to(t, "numpy")
            with pytest.raises(RuntimeError, match="not resizable"):
                resize(t.untyped_storage(), 0)
            t.set_()
            assert a.sum() == 4
        column = pa.array([1.0])
        print(dl.explain(column, "torch").reasons, dl.explain(torch.ones(1), column).reasons)
        print(dl.to(column, "torch").mul_(2).item(), column[0], dl._capsule.torch_loans())
    """)
    assert printed == "('immutable',) ('immutable',)\n2.0 1.0 0"
