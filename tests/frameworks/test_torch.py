import warnings

import numpy as np
import pytest

import dlbridge as dl
from tests.support import run_python

torch = pytest.importorskip("torch")


def test_lazy_bits_are_applied():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert dl.to(z.conj(), "numpy").tolist() == [1 - 2j, 3 + 4j]
    assert dl.to(z.conj().imag, "numpy").tolist() == [-2, 4]
    assert dl.from_dlpack(z.conj().imag).__array__().tolist() == [-2, 4]


def shrunk():
    x = torch.ones(100)[50:]
    x.untyped_storage().resize_(8)
    return x


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


REFUSED = {
    r"dl\.wrap.*\.detach\(\)": lambda: torch.ones(2, requires_grad=True),
    "requires grad": lambda: torch.nn.Parameter(torch.ones(2)),
    "sparse.*sparse_bsr": lambda: torch.eye(2).to_sparse_bsr((1, 1)),
    "meta": lambda: torch.ones(2, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "masked": lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
    "FakeTensor": fake,
    "uint4": lambda: torch.empty(2, dtype=torch.uint4),
    "shrunk": shrunk,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_by_name(message, no_leaks):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = REFUSED[message]()
    with pytest.raises(BufferError, match=message):
        dl.to(x, "numpy")
    assert dl.to(x, "torch") is x


def test_a_tracer_is_refused():
    with pytest.raises(dl.BridgeError, match="tracer"):
        torch.vmap(lambda x: dl.to(x, "numpy"))(torch.ones(2, 2))


def test_a_change_within_pytorch_keeps_the_gradient():
    w = torch.ones(2, 3, requires_grad=True)
    y = dl.to(w.T, "torch", dtype="float64", contiguous=True)
    y.sum().backward()
    assert y.dtype == torch.float64 and y.is_contiguous() and w.grad.sum() == 6


def test_subclasses_and_frozen_parameters_are_shared():
    class Marked(torch.Tensor):
        pass

    t = torch.ones(3)
    for x in (t.as_subclass(Marked), torch.nn.Parameter(t, requires_grad=False)):
        assert dl.to(x, "numpy").ctypes.data == t.data_ptr()
    with torch.inference_mode():
        assert dl.to(torch.ones(2), "numpy").tolist() == [1, 1]


def test_a_refused_struct_is_not_leaked(no_leaks):
    """PyTorch's table does not call the deleter of what it cannot take."""
    target = dl.frameworks.framework_named("torch").core
    odd = dl.asarray(np.zeros(2), dtype="float8_e3m4")
    with pytest.raises(RuntimeError, match="Unsupported"):
        dl._capsule.deliver(odd, target, (1, 0), None)


def test_a_release_without_the_exchange_table():
    printed = run_python("""
        import torch
        del torch.Tensor.__dlpack_c_exchange_api__
        a = np.arange(3.0)
        t = dl.to(a, "torch")
        assert t.data_ptr() == dl.to(t, "numpy").ctypes.data == a.ctypes.data
        assert dl.to((1j * t).conj().imag, "numpy").tolist() == [0, -1, -2]
        print(dl.frameworks.framework_named("torch").route_names)
    """)
    assert printed == "('from_dlpack', '__dlpack__')"


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_cast_within_pytorch_is_range_checked_too(dtype):
    with pytest.raises(OverflowError):
        dl.to(torch.tensor([1000.0], requires_grad=True), "torch", dtype=dtype)


def test_pytorch_has_one_cpu():
    for x in (torch.tensor([1j]).conj(), torch.ones(1, requires_grad=True)):
        assert dl.to(x, "torch", device="cpu:1") is x


def test_a_gradient_of_zeros_that_has_no_memory():
    x = torch.ones(3, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros._is_zerotensor()
    assert dl.to(zeros, "numpy").tolist() == [0, 0, 0]
    assert dl.explain(zeros, "numpy").reasons == ("source_copies",)


def test_a_dual_tensor_is_refused_and_its_neighbours_are_not():
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(dl.BridgeError, match="tangent would be lost"):
            dl.to(dual, "numpy")
        assert dl.to(torch.ones(2), "numpy").tolist() == [1, 1]
        wide = dl.to(dual, "torch", dtype="float64")
        assert forward_ad.unpack_dual(wide).tangent.tolist() == [1, 1]


def test_a_shape_that_exceeds_its_storage_is_refused_on_every_route():
    printed = run_python("""
        import pytest, torch
        for kind in (torch.Tensor, type("Own", (torch.Tensor,), {})):
            t = torch.ones(4).as_subclass(kind)
            t.numpy()
            with pytest.raises(RuntimeError):
                t.resize_(50_000_000)
            for call in (
                lambda: dl.to(t, "numpy", copy=True),
                lambda: dl.to([t], "numpy", device="cpu"),
                lambda: dl.to(t, "torch", copy=True),
                lambda: dl.asarray(t),
                lambda: dl.copy_into(t, np.broadcast_to(0, t.shape)),
            ):
                with pytest.raises(dl.BridgeError, match="past the end") as refusal:
                    call()
                print(refusal.typename)
    """)
    assert printed.split() == ["UnsupportedError"] * 10
