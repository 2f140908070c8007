"""From storage, or from worker processes, to the training step with the fewest copies."""

from dlbridge.pipeline.batching import batches
from dlbridge.pipeline.collating import collate
from dlbridge.pipeline.errors import WorkerError
from dlbridge.pipeline.loader import Loader
from dlbridge.pipeline.parallel import parallel_map
from dlbridge.pipeline.pool import empty

__all__ = ["Loader", "WorkerError", "batches", "collate", "empty", "parallel_map"]
