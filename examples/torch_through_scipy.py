"""Trains a PyTorch model to maximise `scipy.stats.pearsonr`, with no hand-written derivative.

SciPy computes on dlbridge's tensors, whose tape gives the gradient, and `dl.wrap` hands that to
PyTorch.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is imported

import scipy.stats
import torch

import dlbridge as dl

correlation = dl.wrap(lambda x, y: scipy.stats.pearsonr(x, y).statistic, "dlbridge")

torch.manual_seed(0)
features = torch.randn(256, 4)
scores = features[:, 0] * features[:, 1] + torch.sin(features[:, 2])
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

print(f"correlation before: {correlation(model(features)[:, 0], scores).item():.3f}")
for _ in range(150):
    optimizer.zero_grad()
    loss = 1 - correlation(model(features)[:, 0], scores)
    loss.backward()
    optimizer.step()
print(f"correlation after: {correlation(model(features)[:, 0], scores).item():.3f}")
