"""The copy engine against NumPy and ml_dtypes, with each set of kernels."""

import itertools
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlbridge as dl
from dlbridge import _capsule
from tests.support import run_python
from tests.support.layouts import ALL, FLOAT8, STANDARD, numpy_dtype, values, views

pytestmark = pytest.mark.hardware

INTEGERS = STANDARD[1:9]
MINIFLOATS = [*FLOAT8, "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
EXTENTS = st.sampled_from([1, 2, 3, 4, 5, 7, 16, 17, 33, 64, 70])


@pytest.fixture(scope="module", autouse=True, params=["portable", "avx2", "avx512"])
def kernels(request):
    best = _capsule.use_kernels()
    if _capsule.use_kernels(request.param) != request.param:
        pytest.skip(f"this processor has no {request.param}")
    yield request.param
    _capsule.use_kernels(best)


def copied(x, dtype=None):
    return dl.to(dl.asarray(x, dtype=dtype, copy=True), "numpy")


@settings(max_examples=150)
@given(st.data())
def test_any_layout_to_any_layout(data):
    name = data.draw(st.sampled_from(["uint8", "int16", "float32", "float64", "complex128"]))
    source = data.draw(views(name, extents=EXTENTS, max_dims=3))
    if data.draw(st.booleans()):
        source = source.view(source.dtype.newbyteorder()) if "int" in name else source
    dtype = data.draw(st.sampled_from([name, name, "complex64" if "complex" in name else ">f8"]))
    order = data.draw(st.permutations(range(source.ndim)))
    step = data.draw(st.sampled_from([1, 1, -1, 2]))
    whole = np.zeros([source.shape[axis] * abs(step) for axis in order], dtype)
    expected = whole.copy()
    index = (*[slice(None, None, step)] * source.ndim, ...)
    expected[index].transpose(np.argsort(order))[...] = source
    dl.copy_into(whole[index].transpose(np.argsort(order)), source)
    assert np.array_equal(whole, expected)
    assert np.array_equal(copied(source), source)


def image_views(image):
    planar = np.ascontiguousarray(image.transpose(2, 0, 1))
    return [
        image.transpose(2, 0, 1),
        image.transpose(1, 0, 2),
        planar.transpose(1, 2, 0),
        planar[::-1, :, ::-1].transpose(1, 2, 0),
        image[..., ::-1],
        image[..., ::-1].transpose(2, 0, 1),
        image[..., :-1],
        image[..., 0],
        image[:, ::-1],
        image[::-1, ::-1, ::-1],
        image[::2, ::2],
        planar[..., ::3],
    ]


@pytest.mark.parametrize("name", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 6, 7, 8, 16])
def test_few_channels(name, channels):
    for height, width in ((37, 131), (3, 4099)):
        for view in image_views(values((height, width, channels), name)):
            assert np.array_equal(copied(view), view)
            assert np.array_equal(copied(view, "int32"), view)


@pytest.mark.parametrize("name", ["uint8", "uint16", "float32", "float64", "complex128"])
def test_transposes(name):
    for shape in itertools.product([2, 9, 31, 64, 257, 600], repeat=2):
        matrix = values(shape, name)
        for view in (matrix.T, matrix[::-1].T, matrix[:, ::-1].T, matrix[:, ::2].T):
            assert np.array_equal(copied(view), view)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_load_reaches_past_the_source(kernels):
    """The source lies between two pages that fault."""
    printed = run_python(f"""
        import ctypes, mmap
        from tests.capsule.test_copy import image_views
        dl._capsule.use_kernels("{kernels}")
        page, count = mmap.PAGESIZE, 0
        memory = np.frombuffer(mmap.mmap(-1, 107 * page), np.uint8)
        for fence in (0, 106 * page):
            address = ctypes.c_void_p(memory.ctypes.data + fence)
            assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
        for dtype in ("u1", "u2", "u4", "u8"):
            for channels in range(1, 9):
                image = memory[page:-page].view(dtype).reshape(8, -1, channels)
                planar = image.reshape(channels, 8, -1)
                for view in (*image_views(image), planar.transpose(1, 2, 0), image.T):
                    count += np.array_equal(dl.to(view, "numpy", copy=True), view)
        print(count)
    """)
    assert printed == str(4 * 8 * 14)


def test_every_pair_of_dtypes():
    for source, target in itertools.product(ALL, ALL):
        if source.startswith("complex") and not target.startswith("complex"):
            continue
        pattern = [1] * 70 if "e8m0" in source + target else [1, 0, 0, 1, 1] * 14
        result = copied(np.array(pattern).astype(numpy_dtype(source)), target)
        assert result.dtype == numpy_dtype(target)
        assert result.astype(complex).tolist() == pattern, (source, target)


@pytest.mark.parametrize("target", [*INTEGERS, "int4", "uint4", "int2", "uint2"])
def test_the_range_check_is_exact(target):
    limits = ml_dtypes.iinfo(numpy_dtype(target))
    low, high = int(limits.min), int(limits.max)
    edges = {low - 1, low, low + 1, -1, 0, high - 1, high, high + 1, -(2**63), 2**63, 2**64 - 1}
    for source, edge in itertools.product([*INTEGERS, "float32", "float64"], edges):
        if source in INTEGERS and not np.iinfo(source).min <= edge <= np.iinfo(source).max:
            continue
        for place in (5, 70):  # in a vector, and in the tail
            a = np.zeros(71, source)
            a[place] = edge
            if low <= int(a[place]) <= high:
                assert int(copied(a, target)[place]) == int(a[place])
            else:
                with pytest.raises(OverflowError):
                    copied(a, target)


def test_an_integer_is_rounded_once():
    assert copied(np.array([2**24 + 2**16 + 1], "i4"), "bfloat16") == 2**24 + 2**17


def test_floats_are_truncated_to_integers():
    assert copied(np.array([-128.9, -0.9, 127.9]), "int8").tolist() == [-128, 0, 127]
    assert copied(np.array([-0.9, 255.9], "f4"), "uint8").tolist() == [0, 255]
    assert copied(np.array([np.nan, 0.5, -0.0]), "bool").tolist() == [True, True, False]


def same_floats(a, b):
    with np.errstate(invalid="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
    numbers = ~np.isnan(a)
    return np.array_equal(a, b, equal_nan=True) and (np.signbit(a) == np.signbit(b))[numbers].all()


@pytest.mark.parametrize("name", ["float16", "bfloat16", *MINIFLOATS])
def test_small_floats_at_every_value_and_every_tie(name):
    dtype = numpy_dtype(name)
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)
    wide = copied(every, "float32")
    assert same_floats(wide, every)
    assert same_floats(copied(wide, name), every)

    finite = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
    finite = finite[2:] if "e8m0" in name else finite  # ml_dtypes rounds its subnormal input up
    ties = ((finite[:-1] + finite[1:]) / 2).astype(np.float32)
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert same_floats(copied(near, name), near.astype(dtype))
    # Just beside a tie in float64, rounding by way of float32 would pick the wrong neighbour.
    assert np.array_equal(copied(np.nextafter(ties.astype(float), np.inf), name), finite[1:])


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e5m2"])
def test_floats_overflow_to_infinity_where_there_is_one(name):
    assert copied(np.array([1e300, -np.inf] * 9), name).tolist() == [np.inf, -np.inf] * 9


@pytest.mark.parametrize("name", STANDARD)
def test_byte_swaps(name):
    a = values((3, 1500), name)
    swapped = a.astype(a.dtype.newbyteorder())
    assert np.array_equal(copied(swapped), a) and np.array_equal(copied(swapped.T, "c16"), a.T)


def test_lazy_signs():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # complex32 is experimental
        for name in ["int8", "int16", "int32", "int64", "bfloat16", *STANDARD[9:], "complex32"]:
            seed = values((40, 50), "complex64" if "complex" in name else "int8")
            x = torch.from_numpy(seed).to(getattr(torch, name)).T
            assert np.array_equal(copied(torch._neg_view(x), "c16"), -seed.T)
            assert np.array_equal(copied(x.conj(), "c8"), seed.T.conj())
            assert np.array_equal(copied(torch._neg_view(x.conj()), "c8"), -seed.T.conj())


@settings(max_examples=100)
@given(st.data())
def test_many_short_axes(data):
    name = data.draw(st.sampled_from(["uint8", "int16", "float32", "float64", "complex128"]))
    view = data.draw(views(name, extents=st.sampled_from([2, 2, 2, 3, 3, 4, 9]), max_dims=6))
    assert np.array_equal(copied(view), view) and np.array_equal(copied(view, "c8"), view)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_copies_large_enough_for_threads(threads, monkeypatch):
    monkeypatch.setenv("DLBRIDGE_NUM_THREADS", threads)
    image = values((700, 1501, 3), "uint16")
    short = image.ravel()[: 2**21].reshape(-1, 2, 2, 2).transpose(0, 3, 2, 1)
    for view in (image, image.ravel()[::-1], image.reshape(700, -1).T, short, *image_views(image)):
        assert np.array_equal(copied(view), view) and np.array_equal(copied(view, "f4"), view)
    for place in (0, -1):
        wide = np.zeros(2**21, np.int64)
        wide[place] = 2**31
        with pytest.raises(OverflowError):
            copied(wide, "int32")


@pytest.mark.parametrize("name", ["uint8", "int16", "float32", "float64"])
def test_transposes_with_one_short_side(name):
    for short in (2, 3, 8, 9, 33, 64, 65):
        for base in (values((9001, short + 1), name), values((short, 9001), name)):
            for view in (base.T, base[:, 1:].T, base[::-1].T, base[:, ::-1].T):
                assert np.array_equal(copied(view), view)
                assert np.array_equal(copied(view, "f8"), view)


@pytest.mark.parametrize(("source", "sign"), [("int64", 1), ("int64", -1), ("uint64", 1)])
def test_a_64_bit_integer_beside_a_tie_is_rounded_once(source, sign):
    for power in range(53, 63):
        step = 2 ** (power - 7)
        tie = 2**power + step // 2
        values = np.array([sign * (tie + offset) for offset in (-1, 0, 1)], source)
        rounded = dl.to(values, "numpy", dtype="bfloat16").astype("f8")
        assert rounded.tolist() == [sign * n for n in (2**power, 2**power, 2**power + step)]


def test_a_copy_of_booleans_holds_only_zeros_and_ones():
    stored = np.tile(np.array([0, 1, 2, 255], "u1"), (300, 9))
    for view in (stored, stored.T, stored[::-1, ::3], stored[0, 3, ...]):
        filled = np.zeros(view.shape, bool)
        dl.copy_into(filled, view.view(bool))
        for copied in (filled, dl.to(view.view(bool), "numpy", copy=True)):
            assert np.array_equal(copied.view("u1"), view != 0)
