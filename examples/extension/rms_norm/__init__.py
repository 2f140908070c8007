"""RMS norm for float32 arrays of any framework.

`forward(x, weight)` is the C function itself. `rms_norm(x, weight)` is differentiable, and can be
traced by `jax.jit`, `tf.function` and `torch.compile`.
"""

import dlbridge as dl

from ._kernels import backward, forward

__all__ = ["forward", "rms_norm"]

rms_norm = dl.wrap(
    forward,
    "numpy",
    vjp=lambda dy, y, x, weight: backward(dy, x, weight),
    outputs=lambda x, weight: x,
)
