"""A Hugging Face dataset, as a source: the table of its rows, in their present order."""

from __future__ import annotations

from typing import Any

import datasets

from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework, Reading


def _read(dataset: Any, consumer: Consumer) -> Reading:
    if dataset.format["type"] == "custom":
        raise UnsupportedError(
            "cannot exchange a Hugging Face dataset with a transform as a whole. Pass its rows, "
            "as dataset[:], or use dl.pipeline.batches."
        )
    table = dataset.with_format("arrow")[:]
    return {name: table[name] for name in dataset.format["columns"]}


FRAMEWORK = Framework(
    name="datasets",
    title="Hugging Face datasets",
    # Many projects have a package of their own by this name.
    array_types=(datasets.Dataset,) if hasattr(datasets, "arrow_dataset") else (),
    read=_read,
)
