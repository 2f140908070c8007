"""A Loader under real trainers. The ranks talk over loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dlbridge as dl
from tests.support import run_python


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "jax"])
def test_two_ranks_stop_and_resume_with_the_losses_of_an_unbroken_run(trainer, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, Path(__file__).with_name("trainer_ranks.py"), trainer]
    ranks = [subprocess.Popen([*command, rank, tmp_path, port], cwd=tmp_path) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]
    for whole, resumed in results:
        assert len(whole) == 18 and resumed == [whole] * len(resumed)
    epochs = [
        [row for whole, _ in results for _, rows in whole[step : step + 6] for row in rows]
        for step in (0, 6, 12)
    ]
    assert list(map(sorted, epochs)) == [list(range(41))] * 3 and epochs[0] != epochs[1]


KERAS = """
import keras, pytest

x = np.random.default_rng(0).random((60, 4), "f4")

def loader(**keywords):
    pairs = lambda batch: (batch["x"], batch["y"])
    return dl.pipeline.Loader({"x": x, "y": x.sum(1)}, batch_size=16, map=pairs, **keywords)

def fit(*data, **keywords):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, model.fit(*data, epochs=3, verbose=0, **keywords).history["loss"]

model, losses = fit(loader(), validation_data=loader())
np.testing.assert_allclose(losses, fit(x, x.sum(1), batch_size=16, shuffle=False)[1], rtol=1e-5)
np.testing.assert_allclose(model.predict(loader(), verbose=0), model.predict(x, verbose=0), 1e-5)

shuffled, plain = loader(shuffle=True), loader(shuffle=True)
by_hand = (batch for _ in range(3) for batch in plain)
expected = fit(by_hand, steps_per_epoch=4, shuffle=False)[1]
np.testing.assert_allclose(fit(shuffled)[1], expected, rtol=1e-5)
assert shuffled.state_dict()["epoch"] == 3
shuffled.load_state_dict(shuffled.state_dict() | {"batches": 1})
with pytest.raises(ValueError, match="Keras runs whole epochs"):
    fit(shuffled)
"""


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
def test_keras_takes_a_loader(backend):
    run_python(KERAS, env={"KERAS_BACKEND": backend})


def test_padding_to_a_multiple_keeps_compilations_few():
    import jax

    lengths, shapes = np.random.default_rng(0).integers(1, 128, 200), []
    source = pa.table({"tokens": [[1] * n for n in lengths]})
    step = jax.jit(lambda batch: shapes.append(batch["tokens"].shape) or batch["tokens"].sum())
    loader = dl.pipeline.Loader(source, "jax", batch_size=2, pad={"tokens": 0}, pad_multiple=64)
    assert sum(map(step, loader)) == lengths.sum() and sorted(shapes) == [(2, 64), (2, 128)]
