"""The runtime under the ops: their table, dispatch, placement and the executor."""
