"""Trains a graph network in PyTorch over a SciPy adjacency matrix, with one layer in JAX.

Each node belongs to one of four communities. Its own features say little about which, so the
network has to learn from the neighbours. The matrix is never made dense.
"""

import warnings

import jax
import numpy as np
import scipy.sparse
import torch

import dlbridge as dl

NODES, EDGES, CLASSES, WIDTH = 2000, 20_000, 4, 16


def make_graph(rng):
    """A matrix that averages each node's neighbours, most of which are of its own community."""
    labels = np.arange(NODES) % CLASSES
    starts = rng.integers(NODES, size=EDGES)
    within = rng.integers(NODES // CLASSES, size=EDGES) * CLASSES + labels[starts]
    ends = np.where(rng.random(EDGES) < 0.8, within, rng.integers(NODES, size=EDGES))
    edges = scipy.sparse.coo_array((np.ones(EDGES), (starts, ends)), shape=(NODES, NODES))
    edges = edges + edges.T + scipy.sparse.eye_array(NODES)
    adjacency = (scipy.sparse.diags_array(1 / edges.sum(1)) @ edges).tocsr().astype(np.float32)
    adjacency.sum_duplicates()  # also sorts the indices, so that PyTorch can share them
    features = rng.normal(size=(NODES, WIDTH)) + 0.7 * np.eye(CLASSES, WIDTH)[labels]
    return adjacency, features.astype(np.float32), labels


@dl.wrap("jax")
@jax.jit
def jax_layer(adjacency, x, weight):
    """`adjacency` is a sparse tensor of PyTorch's outside, and a BCSR array in here."""
    return jax.nn.gelu(adjacency @ (x @ weight))


class Network(torch.nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.classify = torch.nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.adjacency @ self.classify(jax_layer(self.adjacency, x, self.weight))


def main():
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)
    graph = make_graph(np.random.default_rng(0))
    print(dl.explain(graph[0], "torch"))
    adjacency, features, labels = dl.to(graph, "torch", copy=False)

    network, known = Network(adjacency), NODES // 10
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(features)[:known], labels[:known]).backward()
        optimizer.step()
    accuracy = (network(features).argmax(1) == labels)[known:].float().mean()
    print(f"accuracy on the nodes that had no label: {accuracy:.2f}")


if __name__ == "__main__":
    main()
