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
        (lambda: tf.sparse.eye(2), "sparse"),
        (lambda: tf.ragged.constant([[1], [1, 2]]), "ragged"),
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


def test_a_release_whose_tapes_cannot_be_seen():
    printed = run_python("""
        import tensorflow as tf
        from tensorflow.python import _pywrap_tfe
        del _pywrap_tfe.TFE_Py_TapeSetIsEmpty
        x = tf.ones(2)
        with tf.GradientTape() as tape:
            tape.watch(x)
            print(dl.to(x, "numpy"))
    """)
    assert printed == "[1. 1.]"
