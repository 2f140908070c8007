"""From a source's blocks to the values of a batch."""
