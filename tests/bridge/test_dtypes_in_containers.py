"""One `dtype=` for a whole container, and one for each key."""

import collections
import dataclasses

import numpy as np
import pytest

import dlbridge as dl

torch = pytest.importorskip("torch")
pa = pytest.importorskip("pyarrow")
sparse = pytest.importorskip("scipy.sparse")
pytest.importorskip("jax")

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


def kinds(batch):
    return {key: str(dl.asarray(x).dtype) for key, x in batch.items()}


@pytest.mark.parametrize(
    ("dtype", "held"),
    [
        ("float8_e5m2", 0),
        ("bfloat16", 2),
        ("float16", 2),
        ("float32", 4),
        ("complex64", 4),
        ("float64", 6),
    ],
)
def test_a_float_dtype_casts_floats_and_the_integers_that_it_holds(dtype, held):
    batch = {name: np.array([np.iinfo(name).min, np.iinfo(name).max], name) for name in INTEGERS}
    batch |= {"float64": np.ones(2), "bool": np.array([True, False])}
    result = dl.to(batch, "numpy", dtype=dtype)
    assert kinds(result) == {key: key if key in INTEGERS[held:] else dtype for key in batch}
    assert all(result[key].tolist() == x.tolist() for key, x in batch.items())
    assert all(result[key] is batch[key] for key in INTEGERS[held:])


@pytest.mark.filterwarnings("ignore:Sparse .* support is in beta")
def test_token_ids_keep_their_values_in_every_form():
    ids = np.array([50256, 1001])
    rows, matrix = dl.Ragged(ids, np.array([0, 2])), sparse.csr_array(ids[None])
    for target in ("torch", "jax"):
        found = dl.to([ids, pa.table({"ids": ids}), rows, matrix], target, dtype="bfloat16")
        back = dl.to(found, "numpy")
        for values in (back[0], back[1]["ids"], back[2].values, back[3].data):
            assert values.tolist() == [50256, 1001]
    assert dl.explain([ids], "torch", dtype="bfloat16").shares


def test_one_array_and_an_integer_dtype_are_cast_as_asked():
    ids = np.array([50256])
    assert dl.to(ids, "torch", dtype="bfloat16").item() == 50176
    assert kinds(dl.to({"ids": ids, "x": np.ones(1)}, "torch", dtype="int32")) == {
        "ids": "int32",
        "x": "int32",
    }


def test_a_dict_casts_what_lies_under_its_nearest_key():
    Pair = dataclasses.make_dataclass("Pair", ["image", "label"])
    ids = np.arange(3)
    batch = {"inputs": {"a": ids, "b": ids, "pair": Pair(ids, ids)}, "image": ids, "rest": ids}
    dtype = {"inputs": "float16", "b": None, "image": torch.float32}
    result = dl.to(batch, "torch", dtype=dtype)
    inputs = result.pop("inputs")
    assert kinds(vars(inputs.pop("pair"))) == {"image": "float32", "label": "float16"}
    assert kinds(inputs | result) == {
        "a": "float16",
        "b": "int64",
        "image": "float32",
        "rest": "int64",
    }
    assert dl.shares_memory(result["rest"], ids)
    assert dl.explain(batch, "torch", dtype=dtype).nbytes >= 3 * (2 + 4)


@pytest.mark.parametrize("make", [dict, collections.OrderedDict, pa.table])
@pytest.mark.parametrize("target", ["numpy", "pyarrow"])
def test_by_key_in_a_table_or_at_home(make, target):
    result = dl.to(make({"x": np.arange(2), "y": np.arange(2)}), target, dtype={"x": "float32"})
    assert kinds(result) == {"x": "float32", "y": "int64"}


def test_by_position():
    x, y = dl.to((np.arange(2), np.arange(2)), "numpy", dtype={0: "float32"})
    assert (x.dtype, y.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize("function", [dl.to, dl.explain])
def test_bad_dtypes_by_key(function, no_leaks):
    with pytest.raises(ValueError, match="'imgae'.*Did you mean 'image'"):
        function({"image": np.ones(1)}, "torch", dtype={"imgae": "float32"})
    with pytest.raises(ValueError, match="is for a container"):
        function(np.ones(1), "torch", dtype={"image": "float32"})
    with pytest.raises(TypeError, match="unknown dtype"):
        function({"image": np.ones(1)}, "torch", dtype={"image": "flaot"})
