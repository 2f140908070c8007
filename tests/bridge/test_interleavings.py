"""Crossings, views, writes, frees and drops in random order, against a model of who sees what.

In the model each array is a range of some *memory*. A crossing between mutable arrays gives the
same memory. One that has an immutable array on either side gives new memory with the same values,
whether dlbridge copies at once or on a write.
"""

import contextlib
import gc
import random
from dataclasses import dataclass

import numpy as np
import pytest

import dlbridge as dl

torch = pytest.importorskip("torch")
jnp = pytest.importorskip("jax.numpy")
tf = pytest.importorskip("tensorflow")
pa = pytest.importorskip("pyarrow")
mx = pytest.importorskip("mlx.core")

N = 256
MUTABLE = {
    "numpy": np.copy,
    "torch": torch.tensor,
    "dlbridge": lambda a: dl.asarray(a, copy=True),
}
IMMUTABLE = {
    "jax": lambda a: jnp.array(a),
    "tensorflow": lambda a: tf.constant(a.copy()),
    "pyarrow": lambda a: pa.array(a.tolist(), pa.float32()),
    "mlx": lambda a: mx.array(a),
}
MAKE = MUTABLE | IMMUTABLE


@dataclass(eq=False)
class Held:
    framework: str
    array: object
    model: np.ndarray
    """A view of the model's memory."""
    storage: object
    """Equal for the views of one PyTorch storage."""
    writable: bool


class World:
    def __init__(self, seed):
        self.random, self.held, self.history = random.Random(seed), [], []

    def pick(self, wanted=lambda held: True):
        return self.random.choice([each for each in self.held if wanted(each)] or [None])

    def make(self):
        name, values = self.random.choice([*MAKE, "torch"]), np.arange(N, dtype="f4")
        self.held.append(Held(name, MAKE[name](values), values, object(), name in MUTABLE))

    def cross(self):
        source, name = self.pick(), self.random.choice([*MAKE, "torch"])
        if source is None or name == source.framework:
            return
        keywords = self.random.choice([{}, {}, {}, {}, {"copy": True}, {"writable": True}])
        plan = dl.explain(source.array, name, **keywords)
        with dl.audit() as log:
            array = dl.to(source.array, name, **keywords)
        assert tuple(reason for copy in log.copies for reason in copy.reasons) == plan.reasons
        assert dl.shares_memory(array, source.array) or not plan.shares
        is_alias = source.writable and name in MUTABLE and "copy" not in keywords
        writable = name in MUTABLE and (source.writable or name == "torch" or bool(keywords))
        model = source.model if is_alias else source.model.copy()
        self.held.append(Held(name, array, model, object(), writable))

    def view(self):
        if source := self.pick(lambda held: len(held.model) > 32):
            part = self.random.choice([np.s_[16:], np.s_[:-3], np.s_[1:]])
            array, model = source.array[part], source.model[part]
            self.held.append(Held(source.framework, array, model, source.storage, source.writable))

    def write(self):
        if held := self.pick(lambda held: held.writable):
            if self.random.random() < 0.7:
                held.array[1::2] += 1
                held.model[1::2] += 1
            else:
                dl.copy_into(held.array, held.model + 2)
                held.model += 2

    def free(self):
        """A storage that moves takes its own views along, and leaves every other array behind."""
        held = self.pick(lambda held: held.framework == "torch")
        if held is None or held.array.is_shared():
            return
        storage = held.array.untyped_storage()
        if storage.resizable() and self.random.random() < 0.5:
            storage.resize_(storage.nbytes() + 64)
        else:
            storage.share_memory_()
        whole = held.model if held.model.base is None else held.model.base
        moved = whole.copy()
        for each in (each for each in self.held if each.storage is held.storage):
            start = (each.model.ctypes.data - whole.ctypes.data) // 4
            each.model = moved[start : start + len(each.model)]

    def resize(self):
        if held := self.pick(lambda held: held.framework == "numpy"):
            is_alone = all(each is held or each.storage is not held.storage for each in self.held)
            if is_alone:  # NumPy does not spare its own views
                self.held.remove(held)
                with contextlib.suppress(ValueError):
                    held.array.resize(64 * N, refcheck=False)

    def drop(self):
        if held := self.pick():
            self.held.remove(held)

    def step(self):
        steps = [self.make, self.cross, self.view, self.write, self.free, self.resize, self.drop]
        (step,) = self.random.choices(steps, [2, 8, 2, 6, 1, 1, 1 + len(self.held) / 2])
        self.history.append(step.__name__)
        step()
        scribbles = [torch.full((N,), -1.0), np.full(N, -1, "f4")]
        for held in self.held:
            # `tolist` is a read that leaves a tensor as it is.
            found = held.array.tolist() if held.framework == "torch" else np.asarray(held.array)
            assert np.array_equal(found, held.model) and scribbles, (held.framework, self.history)


@pytest.mark.parametrize("seed", range(4))
def test_every_array_holds_what_the_model_says(seed, no_leaks):
    before = dl._capsule.torch_loans()
    for run in range(25):
        world = World(100 * seed + run)
        for _ in range(80):
            world.step()
    del world
    gc.collect()
    assert dl._capsule.torch_loans() <= before
