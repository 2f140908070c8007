"""Train a classifier of handwritten digits from Parquet files, on two ranks. Then train again, stop
in the middle of an epoch, and resume from a checkpoint. The losses are the same.

Needs: pip install torch pyarrow scikit-learn
"""

import os
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

import dlbridge as dl

RANKS, EPOCHS, STOP_AFTER = 2, 6, 37
PIXELS = [f"pixel_{n}" for n in range(64)]
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLUMNS = {"stack": {"x": PIXELS}, "dtype": {"x": "float32"}, "categories": {"label": NAMES}}


def write_digits(folder):
    """A column for each pixel, and labels as words. The rows to train on are sorted by label."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    table = pa.table(dict(zip(PIXELS, digits.data.T / 16, strict=True)))
    table = table.append_column("label", pa.array(NAMES).take(digits.target))
    pq.write_table(table[::6], folder / "test.parquet")
    train = table.filter([row % 6 > 0 for row in range(len(table))]).sort_by("label")
    pq.write_table(train[:700], folder / "train-0.parquet", row_group_size=50)
    pq.write_table(train[700:], folder / "train-1.parquet", row_group_size=50)


def train(folder, rank, stop_after=None, resume=False):
    """The model, and the loss at each step."""
    loader = dl.pipeline.Loader(
        folder / "train-*.parquet", "torch", batch_size=32, shuffle=True, shard="auto", **COLUMNS
    )
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    parts = {"loader": loader, "model": model, "optimiser": optimiser}
    checkpoint, losses = folder / "checkpoint.pt", []
    if resume:
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for _ in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
            if len(losses) == stop_after:
                if rank == 0:  # its state resumes every rank
                    torch.save({name: x.state_dict() for name, x in parts.items()}, checkpoint)
                dist.barrier()
                return model.module, losses
    return model.module, losses


def run_rank(rank, folder):
    dist.init_process_group("gloo", (folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    _, straight = train(folder, rank)
    _, before = train(folder, rank, stop_after=STOP_AFTER)
    model, after = train(folder, rank, resume=True)
    (test,) = dl.pipeline.batches(folder / "test.parquet", "torch", **COLUMNS)
    accuracy = (model(test["x"]).argmax(1) == test["label"]).float().mean()
    same = "the same" if before + after == straight else "OTHER"
    steps = f"{len(before)} + {len(after)} steps"
    print(f"rank {rank}: {steps} gave {same} losses, accuracy {accuracy:.1%}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as name:
        write_digits(Path(name))
        torch.multiprocessing.spawn(run_rank, (Path(name),), RANKS)
