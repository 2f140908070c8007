"""Files that releases wrote, and the functions that those files name."""


def affine(parameters, x):
    return x * parameters["weight"] + parameters["bias"]
