"""Sparse and ragged data of other people's making, and their code on what we make."""

import runpy

import awkward as ak
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse import csgraph, linalg
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import kneighbors_graph

import dlbridge as dl
from tests.support import ROOT
from tests.support.sparse import dense

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


@pytest.mark.parametrize("target", ["torch", "jax", "tensorflow"])
def test_matrices_of_scikit_learn_whose_indices_are_unsorted(target):
    words = TfidfVectorizer().fit_transform(["the cat sat", "a dog bit the cat", "dog and ant"])
    graph = kneighbors_graph(np.random.default_rng(0).normal(size=(9, 2)), 3, mode="distance")
    assert not graph.has_sorted_indices
    for matrix in (words, graph):
        assert_allclose(dense(dl.to(matrix, target, dtype="float32")), matrix.toarray(), 1e-6)


def test_scipy_solves_and_searches_on_a_pytorch_matrix():
    full = torch.tensor([[4.0, 1, 0], [1, 4, 1], [0, 1, 4]], dtype=torch.float64)
    a = dl.to(full.int().to_sparse_csr(), "numpy", dtype="float64")
    assert_allclose(linalg.cg(a, np.ones(3), rtol=1e-9)[0], np.linalg.solve(full, np.ones(3)))
    assert csgraph.connected_components(a)[0] == 1


def test_the_sparse_gradient_of_an_embedding():
    table = torch.nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([3, 1, 3])).sum().backward()
    for target in ("numpy", "jax", "tensorflow"):
        assert_allclose(dense(dl.to(table.weight.grad, target)), table.weight.grad.to_dense())


def test_awkward_lists_feed_an_embedding():
    lists = ak.to_arrow(ak.Array([[1, 2], [0], [3, 3, 1]])[1:], extensionarray=False)
    table = torch.nn.Embedding(4, 2)
    found = table(dl.to(dl.ragged(lists), "torch")).unbind()
    assert [row.tolist() for row in found] == [table.weight[i].tolist() for i in ([0], [3, 3, 1])]


def test_the_graph_network_example(capsys):
    runpy.run_path(str(ROOT / "examples/graph_network.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count(": shared") == 3 and float(printed.split()[-1]) > 0.9
