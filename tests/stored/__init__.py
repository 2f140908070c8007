"""Files that releases wrote, and the functions that those files name."""


def affine(parameters, x):
    return x * parameters["weight"] + parameters["bias"]


def ones(key, shape, dtype):
    import jax.numpy as jnp

    return jnp.ones(shape, dtype)


def counted(parameters, state, key, x):
    return x * parameters["a"]["w"][...] + state["calls"], {**state, "calls": state["calls"] + 1}
