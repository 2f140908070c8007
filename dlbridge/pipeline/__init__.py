"""From storage, or from worker processes, to the training step with the fewest copies."""

from dlbridge.pipeline.collate import collate
from dlbridge.pipeline.errors import WorkerError
from dlbridge.pipeline.loader import Loader
from dlbridge.pipeline.stages import batches
from dlbridge.pipeline.workers.mapper import parallel_map
from dlbridge.pipeline.workers.memory import empty

__all__ = ["Loader", "WorkerError", "batches", "collate", "empty", "parallel_map"]
