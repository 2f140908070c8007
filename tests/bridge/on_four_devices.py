"""Run by test_sharded.py, in a process whose JAX has four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import dlbridge as dl
from dlbridge.pipeline import Loader, batches, parallel_map

MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)
SPLIT = [("a",), (None, "b"), ("b", "a"), (("a", "b"),)]


def spread(spec, values=VALUES):
    return jax.device_put(values, NamedSharding(MESH, PartitionSpec(*spec)))


@pytest.mark.parametrize("target", ["numpy", "torch", "dlbridge"])
@pytest.mark.parametrize("spec", SPLIT)
def test_a_sharded_array_is_gathered_once(spec, target, no_leaks):
    x = spread(spec)
    plan = dl.explain(x, target)
    assert (plan.reasons, plan.nbytes) == (("sharded",), 128)
    with dl.audit() as log:
        assert_array_equal(dl.to(x, target), VALUES)
        assert_array_equal(dl.to(x, target, dtype="int8"), VALUES.astype("int8"))
    copies = [(copy.reasons, copy.nbytes) for copy in log.copies]
    assert copies == [(("sharded",), 128), (("dtype", "sharded"), 32)]
    with pytest.raises(dl.CopyRequiredError, match="several devices"):
        dl.to(x, target, copy=False)


def test_a_replicated_array_shares_a_replica():
    x = spread(())
    t = dl.to(x, "torch", copy=False)
    assert t.data_ptr() == x.addressable_shards[0].data.unsafe_buffer_pointer()
    assert dl.shares_memory(x, t) and not dl.shares_memory(x, dl.to(x, "torch", copy=True))
    on_third = dl.to(x, "jax", device="cpu:2", copy=False)
    assert on_third.unsafe_buffer_pointer() == x.addressable_shards[2].data.unsafe_buffer_pointer()


@pytest.mark.parametrize("spec", [*SPLIT, ()])
def test_an_example_gives_its_sharding(spec):
    example = spread(spec)
    rows = pa.chunked_array([VALUES[:1].tolist(), VALUES[1:].tolist()], pa.list_(pa.float32()))
    for x in (VALUES, torch.tensor(VALUES), jnp.asarray(VALUES), spread(("b", "a")), rows):
        plan = dl.explain(x, example)
        with dl.audit() as log:
            y = dl.to({"x": x, "n": 1}, example)["x"]
        assert y.sharding == example.sharding and log.nbytes == plan.nbytes
        assert_array_equal(y + example, 2 * VALUES)
        assert not dl.shares_memory(x, dl.to(x, example, copy=True))
    assert dl.to(example, example) is example
    assert dl.to(VALUES, example, device="cpu:1").devices() == {jax.devices()[1]}


@pytest.mark.parametrize("shape", [(3, 2), (4,), (3,)])
def test_a_shape_that_the_sharding_does_not_divide_is_replicated(shape):
    x = np.random.default_rng(0).random(shape, "f4")
    for example in (spread(("a", "b")), jax.pmap(jnp.sin)(VALUES)):
        y = dl.to(x, example)
        assert y.devices() == example.devices()
        assert y.is_fully_replicated or y.sharding == example.sharding
        assert_array_equal(y + 0 * example.sum(), x)


def test_a_sparse_array_cannot_be_sharded():
    with pytest.raises(TypeError, match="sparse array for a sharded example"):
        dl.to(scipy.sparse.eye_array(4), spread(("a", "b")))


PIPELINES = {
    "batches": lambda data, to: batches(data, to, batch_size=4, passthrough="id"),
    "Loader": lambda data, to: Loader(data, to, batch_size=4, passthrough="id", copy=True),
    "map": lambda data, to: Loader(data, to, batch_size=4, passthrough="id", map=dict),
    "workers": lambda data, to: parallel_map(
        dict, batches(data, batch_size=4, passthrough="id"), to=to, workers=1
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_give_batches_the_sharding_of_an_example(name):
    example, x = spread(("a",)), np.arange(88, dtype=np.int64).reshape(11, 8)
    *whole, short = PIPELINES[name]({"x": x, "id": np.array(list("abcdefghijk"))}, example)
    assert [batch["x"].sharding for batch in whole] == [example.sharding] * 2
    assert short["x"].is_fully_replicated and short["x"].devices() == example.devices()
    assert_array_equal(jnp.concat([batch["x"] for batch in (*whole, short)]), x)
    assert short["id"].tolist() == ["i", "j", "k"]


def test_a_sharding_is_a_device():
    sharding, x = spread(("a",)).sharding, np.arange(64, dtype=np.int32).reshape(8, 8)
    for source in (x, jnp.asarray(x), spread(("b",), x)):
        result = dl.to(source, "jax", device=sharding)
        assert result.sharding == sharding
        assert_array_equal(result, x)
    for keywords in ({}, {"shuffle": True}, {"map": dict}):
        loader = Loader({"x": x}, "jax", batch_size=4, device=sharding, **keywords)
        assert [batch["x"].sharding for batch in loader] == [sharding] * 2
    last = jax.devices()[3]
    assert dl.to(x, "jax", device=jax.sharding.SingleDeviceSharding(last)).devices() == {last}
    with pytest.raises(ValueError, match="unknown device"):
        dl.to(x, "numpy", device=sharding)
    with pytest.raises(ValueError, match="collate takes no sharding"):
        dl.pipeline.collate("jax", device=sharding)


def test_a_scalar_beside_sharded_arrays_is_replicated():
    example = spread(("a", "b"))
    batch = dl.to({"x": VALUES, "step": np.int32(7)}, example)
    assert batch["x"].sharding == example.sharding and batch["step"].is_fully_replicated
    assert np.array_equal(batch["x"] + batch["step"], VALUES + 7)


def test_within_jax():
    x = spread(("a", "b"))
    assert dl.to(x, "jax") is x
    half = dl.to(x, "jax", dtype="bfloat16")
    assert (half.sharding, half.dtype) == (x.sharding, jnp.bfloat16)
    assert_array_equal(half, VALUES)
    assert dl.to(x, "jax", device="cpu:3").devices() == {jax.devices()[3]}
    assert_array_equal(jax.jit(lambda y: dl.to(y, x))(x), VALUES)


def test_functions_of_dense_arrays():
    x, into = spread(("a",)), np.zeros_like(VALUES)
    dl.copy_into(into, x)
    for result in (into, dl.asarray(x), dl.share(x)):
        assert_array_equal(result, VALUES)
    with pytest.raises(ValueError, match="immutable"):
        dl.copy_into(x, into)
    assert dl.to(spread(("a",), VALUES[:, :0]), "numpy").shape == (4, 0)
    assert_array_equal(
        dl.to(spread(("a",), VALUES > 3), "pyarrow").storage[0].values, VALUES[0] > 3
    )


def test_wrap_takes_sharded_arrays():
    x = spread(("a", "b"))
    square = dl.wrap(lambda t: (t * t).sum(), "torch")
    assert_array_equal(jax.grad(square)(x), 2 * VALUES)
    t = torch.ones(4, 8, requires_grad=True)
    dl.wrap(lambda a: a * x, "jax")(t).sum().backward()
    dl.wrap(lambda a, b: a * b, "jax")(t, x).sum().backward()
    assert_array_equal(t.grad, 2 * VALUES)
