import dataclasses
import gc
import os
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import dlbridge as dl
from dlbridge.pipeline import collate

pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create"),
]


@dataclasses.dataclass
class Sample:
    image: object
    label: object


def sample(n):
    image = torch.full((2, 3), n).T
    return {"image": image, "more": [np.float32(n), n, n / 2, n > 0], "name": f"#{n}"}


def test_it_agrees_with_pytorchs_own():
    samples = [sample(n) for n in range(3)]
    ours, theirs = collate()(samples), default_collate(samples)
    assert ours.pop("name") == theirs.pop("name")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_one_copy_reaches_jax():
    samples = [Sample(np.arange(5, dtype="f4")[::-1] + n, n / 2) for n in range(3)]
    with dl.audit(strict=True) as log:
        batch = pickle.loads(pickle.dumps(collate(to=jax.numpy)))(samples)
    assert isinstance(batch.image, jax.Array) and batch.image[:, 0].tolist() == [4, 5, 6]
    assert batch.label.tolist() == [0, 0.5, 1] and [c.nbytes for c in log.copies] == [60, 12]


def test_with_workers_no_descriptor_is_held_for_a_batch():
    jax.numpy.zeros(3).block_until_ready()
    samples = [(np.broadcast_to(np.float32(n), 20_000), n, str(n)) for n in range(120)]
    loader = DataLoader(samples, batch_size=2, num_workers=2, collate_fn=collate(to="jax"))
    gc.collect()  # or a forked worker might run the destructors of another framework's garbage
    before = len(os.listdir("/proc/self/fd"))
    with dl.audit(strict=True):
        kept = list(loader)
    assert len(os.listdir("/proc/self/fd")) < before + 20
    for n, (images, labels, names) in zip(range(0, 120, 2), kept, strict=True):
        assert isinstance(images, jax.Array) and names == [str(n), str(n + 1)]
        assert np.unique(np.asarray(images)).tolist() == labels.tolist() == [n, n + 1]


def test_collate_itself_is_no_collate_fn():
    with pytest.raises(TypeError, match=r"pass collate\(to="):
        next(iter(DataLoader([1], collate_fn=collate)))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([{"x": np.zeros(2)}, {"x": np.zeros(3)}], r"\['x'\].*float64\[2\].*float64\[3\]"),
        ([np.zeros(2), np.zeros(2, "i1")], "int8"),
        ([{"x": 1}, {"y": 1}], "'x'.*'y'"),
        ([(1, 2), (1,)], "another is tuple"),
        ([np.zeros(2), None], "NoneType"),
        ([None, np.zeros(2)], "NoneType"),
        ({"x": np.zeros(2)}, "a list of samples"),
        ([1, 2**70], "cannot stack the numbers"),
    ],
)
def test_samples_that_differ(samples, message):
    with pytest.raises(dl.BridgeError, match=message):
        collate()(samples)
