import numpy as np
import pytest

import dlbridge as dl
from tests.support import aligned, run_python

jax = pytest.importorskip("jax")
jnp = jax.numpy


def test_a_result_that_is_still_being_computed_is_waited_for():
    x = jnp.ones((700, 700))
    assert (dl.to(x @ x, "numpy") == 700).all()


def test_permuted_memory_is_shared_only_where_jax_keeps_its_layout():
    a = aligned(np.arange(24), "f4").reshape(2, 3, 4).transpose(2, 0, 1)
    if jax.__version_info__ >= (0, 11, 2):
        x = dl.to(a, "jax", copy=False)
    else:
        with pytest.raises(dl.CopyRequiredError, match="safe only with row-major"):
            dl.to(a, "jax", copy=False)
        x = dl.to(a, "jax")
    assert np.array_equal(jax.device_put(x, may_alias=False) + 1, a + 1)


def test_an_import_is_committed_only_to_a_device_that_was_named():
    code = """
        import jax, torch
        first, second = jax.devices()
        there = jax.device_put(jax.numpy.ones(16), second)
        for x in (torch.ones(16), np.ones(16, "f4")[::-1], dl.asarray([1] * 16, dtype="int4")):
            free = dl.to({"x": x}, "jax")["x"]
            assert not free.committed and (free.astype("f4") + there).device == second
            for named in (dl.to(x, "jax", device="cpu:0"), dl.to(x, jax.numpy.ones(1))):
                assert named.committed and named.device == first
            assert dl.to(x, there).committed and dl.to(x, there).device == second
        assert dl.to(there, "jax", copy=True).device == second
        assert dl.to(dl.asarray(there), "jax").committed
        assert dl.to(jax.device_put(there, first), "jax", copy=True).committed
        with jax.default_device(second):
            step = jax.jit(lambda x: x + 1)
            for x in [torch.ones(16), np.ones(16, "f4")] * 2:
                assert step(dl.to(x, "jax")).device == second
        print("checked")
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert run_python(code, env=flags) == "checked"


def test_donation_changes_neither_side():
    donate = jax.jit(lambda v: v + 1, donate_argnums=0)
    a, x = aligned(np.ones(1000), "f4"), jnp.zeros(1000) + 1
    view = dl.to(x, "numpy")
    jax.block_until_ready([donate(dl.to(a, "jax", copy=False)), donate(x)])
    assert a.sum() == view.sum() == 1000


def test_refusals_by_name():
    with pytest.raises(dl.BridgeError, match=r"tracer.*dl\.wrap"):
        jax.jit(lambda x: dl.to(x, "numpy"))(1.0)
    with pytest.raises(dl.BridgeError, match="key_data"):
        dl.to(jax.random.key(0), "numpy")
    gone = jnp.ones(2) + 1
    gone.delete()
    with pytest.raises(dl.BridgeError, match="deleted"):
        dl.to(gone, "numpy")


def test_crossings_inside_jit():
    assert jax.jit(lambda x: dl.to(x, "jax") + dl.to(np.ones(2, "f4"), "jax"))(1.0).sum() == 4


def test_several_devices_and_the_public_fallback():
    printed = run_python(
        """
        import jax, jaxlib._jax
        from tests.support import aligned, read_only

        real = jaxlib._jax.dlpack_managed_tensor_to_buffer
        jaxlib._jax.dlpack_managed_tensor_to_buffer = None  # as if a release had changed it
        a = read_only(aligned(range(4), "f4"))
        dl.explain(a, "jax")
        jaxlib._jax.dlpack_managed_tensor_to_buffer = real
        x = dl.to(a, "jax", copy=False)
        assert x.unsafe_buffer_pointer() == a.ctypes.data
        print(dl.frameworks.framework_named("jax").route_names[0])

        second = jax.device_put(x, jax.devices()[1])
        assert dl.to(a, second).device == dl.to(x, second).device == second.device
        assert dl.to(second, x).device == x.device and dl.to(second, second) is second
        assert dl.to(second, "jax", copy=True).device == second.device
        assert dl.to(x.astype("int4"), second).device == second.device
        assert dl.to(second, "numpy", copy=False).tolist() == [0, 1, 2, 3]

        mesh = jax.make_mesh((2,), ("x",))
        for spec in (jax.sharding.PartitionSpec("x"), jax.sharding.PartitionSpec()):
            spread = jax.device_put(x, jax.NamedSharding(mesh, spec))
            print(dl.to(spread, "numpy").tolist() == [0, 1, 2, 3])
        """,
        env={"JAX_NUM_CPU_DEVICES": "2"},
    )
    assert printed.split() == ["from_dlpack", "True", "True"]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="needs __numpy_dtype__")
def test_jax_asarray_takes_a_tensor():
    assert jnp.asarray(dl.asarray([1, 2], dtype="int16")).dtype == np.int16
