"""One library, held against the DLPack standard."""
