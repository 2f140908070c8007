"""What each framework accepts, and its quickest way in and out. One file for each."""

from dlbridge.frameworks.base import Chunks, Consumer, Framework, Reading
from dlbridge.frameworks.registry import (
    BUILT_IN,
    TARGETS,
    framework_named,
    framework_of,
    read_arrow,
    register_framework,
    resolve_target,
)

__all__ = [
    "BUILT_IN",
    "TARGETS",
    "Chunks",
    "Consumer",
    "Framework",
    "Reading",
    "framework_named",
    "framework_of",
    "read_arrow",
    "register_framework",
    "resolve_target",
]
