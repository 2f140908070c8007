import numpy as np
import pytest

import dlbridge as dl
from tests.support import run_python

tf = pytest.importorskip("tensorflow")


def test_a_variable_gives_a_snapshot():
    variable = tf.Variable([1.0, 2.0])
    a = dl.to(variable, "numpy", copy=False)
    variable.assign_add([1.0, 1.0])
    assert a.tolist() == [1, 2] and dl.to(variable, "numpy").tolist() == [2, 3]


def test_a_slice_that_tensorflow_shares_with_its_parent():
    x = tf.reshape(tf.range(12), (4, 3))
    assert dl.to(x[1:], "numpy").tolist() == x[1:].numpy().tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.constant(["a"]), "string"),
        (lambda: tf.ragged.constant([[[1], [1, 2]]]), "2 ragged axes"),
        (lambda: tf.Variable(1.0).handle, "resource"),
        (lambda: tf.cast([1], tf.qint8), "qint8"),
    ],
)
def test_refusals_by_name(make, message):
    with pytest.raises(BufferError, match=message):
        dl.to(make(), "numpy")


def test_a_symbolic_tensor_is_refused():
    with pytest.raises(Exception, match="tracer"):
        tf.function(lambda x: dl.to(x, "numpy"), autograph=False)(tf.ones(2))


def test_a_recorded_tensor_is_refused_and_others_pass():
    x = tf.ones(2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with pytest.raises(dl.BridgeError, match=r"dl\.wrap.*stop_gradient"):
            dl.to(x * 2, "numpy")
        assert dl.to(tf.stop_gradient(x * 2), "numpy").tolist() == [2, 2]
        assert dl.to(tf.zeros(1), "numpy") == np.zeros(1)


def test_a_change_within_tensorflow_keeps_the_gradient():
    x = tf.ones(2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = dl.to(x, "tensorflow", dtype="float64") * 3
    assert tape.gradient(y, x).numpy().tolist() == [3, 3]


def test_a_release_whose_tape_query_has_changed_still_refuses_to_cut_a_gradient():
    printed = run_python("""
        import pytest, tensorflow as tf
        from tensorflow.python.eager import record
        x, other = tf.ones(2), tf.ones(2)
        with tf.GradientTape() as tape:
            tape.watch(x)
            tape.watch(tf.ones(1))
            real, record.should_record_backprop = record.should_record_backprop, lambda _: False
            print(dl.to(other, "numpy"))
            record.should_record_backprop = real
            with pytest.raises(dl.BridgeError, match="GradientTape is recording"):
                dl.to(x * 2, "numpy")
        print(dl.to(x, "numpy"))
    """)
    assert printed.splitlines() == ["[1. 1.]"] * 2


def test_a_named_device_or_example_is_honoured():
    printed = run_python("""
        import pytest, tensorflow as tf
        logical = [tf.config.LogicalDeviceConfiguration()] * 2
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, logical)
        with tf.device("CPU:1"):
            example = tf.ones(1)
        a = dl.asarray([1.0, 2.0])
        for y in (
            dl.to(a, example),
            dl.to(a, "tensorflow", device="/CPU:1", copy=True),
            dl.to(tf.ones(2), example),
            dl.to(a, example, dtype="float8_e5m2"),
            dl.to(example, "tensorflow", device="cpu:0"),
            dl.to(dl.to(a, "dlbridge", device="cpu:1"), "tensorflow"),
        ):
            print(y.device[-1])
        with pytest.raises(dl.BridgeError, match="no device cpu:2"):
            dl.to(a, "tensorflow", device="cpu:2")
    """)
    assert "".join(printed.split()) == "111100"
