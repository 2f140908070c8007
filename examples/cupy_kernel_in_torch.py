"""A PyTorch model trains through a layer that is written as two CUDA kernels, with CuPy.

It needs a GPU, or the simulated one: ./scripts/gpu run python examples/cupy_kernel_in_torch.py
"""

import copy

import cupy
import torch

import dlbridge as dl

SOURCE = r"""
extern "C" __global__ void forward(const float *x, const float *slope, float *y, int size) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size)
        y[i] = x[i] / (1 + expf(-*slope * x[i]));
}

extern "C" __global__ void backward(const float *dy, const float *x, const float *slope,
                                    float *dx, float *dslope, int size) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) {
        float gate = 1 / (1 + expf(-*slope * x[i])), change = dy[i] * x[i] * gate * (1 - gate);
        dx[i] = dy[i] * gate + change * *slope;
        dslope[i] = change * x[i];
    }
}
"""
KERNELS = {name: cupy.RawKernel(SOURCE, name) for name in ("forward", "backward")}


def launch(name, *arrays):
    size = arrays[0].size
    KERNELS[name](((size + 255) // 256,), (256,), (*arrays, cupy.int32(size)))


def swish(x, slope):
    x = cupy.ascontiguousarray(x)  # the kernels know nothing of strides
    y = cupy.empty_like(x)
    launch("forward", x, slope, y)
    return y


def swish_vjp(dy, y, x, slope):
    dy, x = cupy.ascontiguousarray(dy), cupy.ascontiguousarray(x)
    dx, dslope = cupy.empty_like(x), cupy.empty_like(x)
    launch("backward", dy, x, slope, dx, dslope)
    return dx, dslope.sum()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 16), torch.nn.Linear(16, 1)
        self.slope = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, activation):
        return self.last(activation(self.first(x), self.slope))


def train(model, activation, x, y):
    """The losses. The last step's gradients are left on the model."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(x, activation) - y).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


torch.manual_seed(0)
with torch.cuda.stream(torch.cuda.Stream()):  # CuPy stays on its default stream
    x = torch.randn(64, 4).cuda()
    y = x.prod(1, keepdim=True).tanh() + x[:, :1].abs()
    model = Model().cuda()
    reference = copy.deepcopy(model)

    with dl.audit(strict=True) as log:  # any copy would raise
        losses = train(model, dl.wrap(swish, "cupy", vjp=swish_vjp), x, y)
    train(reference, lambda x, slope: x * torch.sigmoid(slope * x), x, y)
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    error = max((ours.grad - theirs.grad).abs().max().item() for ours, theirs in pairs)

print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, with {log}")
print(f"the gradients differ from PyTorch's own by at most {error:.1e}")
