import runpy

from tests.support import ROOT


def printed_by(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_network_learns_through_the_ode_solver(capsys):
    first, *_, last = printed_by("torch_through_jax_ode.py", capsys)
    assert float(first[-2]) > 5 and float(last[-2]) < 0.15


def test_optax_fine_tunes_minilm(capsys):
    first, *_, last, accuracy = printed_by("fine_tune_with_optax.py", capsys)
    assert float(last[-1]) < float(first[-1]) / 1.5 and float(accuracy[-1]) > 0.95


def test_optax_trains_the_module(capsys):
    assert float(printed_by("torch_module_with_optax.py", capsys)[-1][-1]) > 0.97
