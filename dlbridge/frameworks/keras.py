"""Keras's variables, which stand for the arrays of its back end."""

from operator import attrgetter

import keras

from dlbridge.frameworks.base import Framework

FRAMEWORK = Framework(
    name="keras",
    title="Keras",
    # Those of Keras 2 are TensorFlow's own.
    array_types=(keras.Variable,) if hasattr(keras, "Variable") else (),
    value_of=attrgetter("value"),
)
