"""Which reads of a copy-on-write tensor make PyTorch copy it, on the CPU and on the GPU.

A read copies if its kernel asks for a pointer to write through. PyTorch's own lazy clone hangs on
the same request as dlbridge's copy-on-write, and stands in for it here. This says how much
copy-on-write could save on a GPU, where dlbridge copies at once.
"""

import os

import torch
from torch.nn import functional


def backward_of(function):
    def run(x):
        weight = torch.ones_like(x, requires_grad=True)
        function(x, weight).sum().backward()

    return run


def image(x):
    return x.view(1, 4, 8, 8)


READS = {
    "add": lambda x: x + x,
    "cast": lambda x: x.half(),
    "clone": lambda x: x.clone(),
    "to the host": lambda x: x.to("cpu", copy=True),
    "sum": lambda x: x.sum(0),
    "cumsum": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(),
    "topk": lambda x: x.topk(2),
    "cat": lambda x: torch.cat([x, x]),
    "index": lambda x: x[[1, 3]],
    "embedding": lambda x: functional.embedding(x.new_zeros(2, dtype=torch.long), x),
    "softmax": lambda x: x.softmax(1),
    "layer norm": lambda x: functional.layer_norm(x, (16,)),
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "matmul": lambda x: x @ x,
    "convolution": lambda x: functional.conv2d(image(x), image(x)),
    "pooling": lambda x: functional.max_pool2d(image(x), 2),
    "attention": lambda x: functional.scaled_dot_product_attention(*[image(x)] * 3),
    "fft": torch.fft.rfft,
    "solve": lambda x: torch.linalg.solve(x, x),
    "matmul's backward": backward_of(torch.matmul),
    "convolution's backward": backward_of(lambda x, w: functional.conv2d(image(x), image(w))),
}


def copies(read, device):
    original = torch.rand(16, 16, device=device) + torch.eye(16, device=device)
    lazy = original._lazy_clone()
    read(lazy)
    return not torch._C._is_cow_tensor(lazy)


if __name__ == "__main__":
    # The simulator's kernels ask for every pointer, so they say nothing of a GPU's.
    counts = []
    for device in ("cpu",) if "STAND_IN_KERNELS" in os.environ else ("cpu", "cuda"):
        names = [name for name, read in READS.items() if copies(read, device)]
        print(f"reads that copy on {device}: {', '.join(names) or 'none'}")
        counts.append(f"{len(names)} on {device}")
    print(f"of {len(READS)} reads, these copy: {', '.join(counts)}")
