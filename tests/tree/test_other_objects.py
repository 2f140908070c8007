"""What lies beside the arrays in a container: strings, settings, and objects that hide arrays."""

import argparse
import functools
import logging
import pathlib
import random
import types

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import tensorflow as tf
import torch

import dlbridge as dl

A = np.ones(2)
CALLS = {
    "to": lambda x: dl.to(x, "torch"),
    "explain": lambda x: dl.explain(x, "torch"),
    "share": dl.share,
    "grad": dl.grad(lambda x: 0.0),
}


class Sample:
    def __init__(self, held):
        self.held = held


class Slotted:
    __slots__ = ("held",)
    __init__ = Sample.__init__


class Transform(Sample):
    def __call__(self, x):
        return x - self.held


class Batch(dict):
    pass


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "hiding",
    [
        Sample(A),
        Slotted(A),
        Transform(A),
        argparse.Namespace(held=[{"a": A}]),
        Sample(Sample(Sample(Sample(Sample(Sample(A)))))),
        Sample(scipy.sparse.eye_array(2)),
        Sample(pd.DataFrame({"a": A})),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_object_that_hides_an_array_is_refused_by_name(call, hiding):
    in_attribute = Batch(x=A)
    in_attribute.extra = hiding
    for given in ({"x": A, "other": hiding}, in_attribute, types.SimpleNamespace(x=hiding)):
        with pytest.raises(dl.BridgeError, match=f"{type(hiding).__name__}: its attribute 'held'"):
            CALLS[call](given)


def test_a_model_and_a_set_are_told_the_way_out():
    with pytest.raises(TypeError, match=r"at \['model'\]: .*Linear.*state_dict\(\)"):
        dl.to({"model": torch.nn.Linear(1, 1), "x": A}, "jax")
    with pytest.raises(TypeError, match="a set: one of its members holds an array"):
        dl.to([{torch.ones(1)}, A], "numpy")
    with pytest.raises(TypeError, match="dict_values: one of its members holds an array"):
        dl.to([{"x": A}.values(), A], "torch")
    with pytest.raises(TypeError, match=r"Normal: its attribute 'loc' holds an array"):
        dl.to(torch.distributions.Normal(0, 1), "numpy")


def test_an_object_passes_if_its_arrays_are_already_as_asked():
    given = {"model": torch.nn.Linear(1, 1), "x": A}
    assert dl.to(given, "torch")["model"] is given["model"]
    for change in ({"copy": True}, {"dtype": "float16"}, {"device": "cpu"}):
        with pytest.raises(dl.BridgeError, match="Linear"):
            dl.to(given, "torch", **change)


def test_code_and_settings_pass_as_they_are():
    logger, ring = logging.getLogger("beside arrays"), Sample(None)
    logger.last, ring.held = A, Sample(ring)
    others = [
        lambda: A,
        Sample(A).__init__,
        functools.partial(np.add, A),
        jax.jit(lambda x: x + A),
        dl.wrap(np.sin, "numpy"),
        np,
        Sample,
        (x for x in [A]),
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(0),
        torch.Generator(),
        torch.nn.ReLU(),
        pathlib.Path("."),
        pd.Timestamp(0),
        types.SimpleNamespace(rate=0.1, sizes=[1, 2]),
        argparse.Namespace(rate=np.float32(0.1), history=[np.float64(1)], log=logger, xp=np),
        Sample(np.array(["cat", "dog"])),
        ring,
    ]
    for walk in (lambda x: dl.to(x, "torch"), dl.share):
        _, result = walk([A, others])
        assert all(new is old for new, old in zip(result, others, strict=True))


def test_a_helper_that_only_knows_its_container_is_kept():
    batch = Batch(x=A)
    batch.plot = Sample(batch)
    assert dl.to(batch, "torch").plot is batch.plot


def test_a_wrapped_function_gets_the_very_object():
    seen = []
    others = Sample(A), types.SimpleNamespace(a=A)
    dl.wrap(lambda x, *rest: seen.extend(rest) or x, "jax")(torch.ones(1), *others)
    assert all(new is old for new, old in zip(seen, others, strict=True))


def test_a_namespace_that_describes_memory_is_one_array():
    described = types.SimpleNamespace(__array_interface__=A.__array_interface__, owner=A)
    assert dl.share([described])[0].tolist() == [1, 1]


TEXTS = {
    "unicode": np.array(["a", "b"]),
    "bytes": np.array([b"a"]),
    "variable width": np.array(["a"], np.dtypes.StringDType()),
    "objects": np.array([["a", None], ["b", float("nan")]], object),
    "pandas": pd.Series(["a", None]),
    "categories": pd.Series(["a"], dtype="category"),
    "Arrow": pa.chunked_array([["a", None]]),
    "Arrow lists": pa.array([["a"], ["b", "c"]]),
    "TensorFlow": tf.constant(["a"]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_an_array_of_strings_passes_through_a_container(name):
    text = TEXTS[name]
    given = {"x": A, "names": text, "again": [text]}
    for result in (dl.to(given, "dlbridge", dtype="float32"), dl.share(given)):
        assert type(result["x"]) is dl.Tensor and result["names"] is result["again"][0] is text
    assert dl.explain(given, "torch").shares
    with pytest.raises(BufferError, match="string|object"):
        dl.to(text, "torch")
    with pytest.raises(BufferError, match=r"at \['names'\]"):
        dl.to({"names": text}, "torch")


def test_a_table_keeps_its_column_of_strings():
    result = dl.to(pa.table({"name": ["a"], "x": [1.0]}), "torch")
    assert result["name"].to_pylist() == ["a"] and result["x"].tolist() == [1]


@pytest.mark.parametrize("objects", [[1, 2], ["a", 1.5], [None]])
def test_an_array_of_other_objects_is_still_refused(objects):
    with pytest.raises(BufferError, match="object array"):
        dl.to({"x": A, "other": np.array(objects, object)}, "torch")
