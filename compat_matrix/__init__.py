"""Tests of array libraries against each other, and against the DLPack standard.

The commands are `dlbridge matrix` and `dlbridge check`. This package uses only dlbridge's public
API, and its own public names are those in `__all__`.
"""

from .conformance.checking import check_consumer, check_producer

__all__ = ["check_consumer", "check_producer"]
