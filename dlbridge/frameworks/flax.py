"""The variables of Flax NNX, which stand for their values."""

from typing import Any

from flax import nnx

from dlbridge.frameworks.base import Framework


def _value_of(variable: Any) -> Any:
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


FRAMEWORK = Framework(name="flax", title="Flax", array_types=(nnx.Variable,), value_of=_value_of)
