import numpy as np
import pytest

import dlbridge as dl
from tests.support import aligned, run_python

jax = pytest.importorskip("jax")
jnp = jax.numpy


def test_a_result_that_is_still_being_computed_is_waited_for():
    x = jnp.ones((700, 700))
    assert (dl.to(x @ x, "numpy") == 700).all()


def test_permuted_memory_is_shared_and_computed_on():
    a = aligned(np.arange(24), "f4").reshape(2, 3, 4).transpose(2, 0, 1)
    x = dl.to(a, "jax")
    assert np.array_equal(jax.jit(lambda v: v + 1)(x), a + 1)
    if jax.__version_info__ >= (0, 10):
        assert dl.shares_memory(x, a) and dl.to(x, "numpy", copy=False).strides == a.strides


def test_donation_changes_neither_side():
    donate = jax.jit(lambda v: v + 1, donate_argnums=0)
    a, x = aligned(np.ones(1000), "f4"), jnp.zeros(1000) + 1
    view = dl.to(x, "numpy")
    jax.block_until_ready([donate(dl.to(a, "jax")), donate(x)])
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
        x = dl.to(a, "jax")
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
            try:
                dl.to(jax.device_put(x, jax.NamedSharding(mesh, spec)), "numpy")
            except BufferError as error:
                print("several devices" in str(error))
        """,
        env={"JAX_NUM_CPU_DEVICES": "2"},
    )
    assert printed.split() == ["from_dlpack", "True", "True"]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="needs __numpy_dtype__")
def test_jax_asarray_takes_a_tensor():
    assert jnp.asarray(dl.asarray([1, 2], dtype="int16")).dtype == np.int16
