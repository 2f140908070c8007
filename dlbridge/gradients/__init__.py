"""Gradients across frameworks.

`dispatching` turns a call into a flat program, `programs` derives others from it, and `systems`
ties programs to each autodiff system, once as the caller and once as the callee.
"""

from dlbridge.gradients.errors import CapturedParameterWarning
from dlbridge.gradients.modules import as_function, as_module
from dlbridge.gradients.wrapping import wrap

__all__ = ["CapturedParameterWarning", "as_function", "as_module", "wrap"]
