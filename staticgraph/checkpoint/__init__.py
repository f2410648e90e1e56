"""Saving and loading state."""

from staticgraph.checkpoint.files import replace_file
from staticgraph.checkpoint.matching import assign
from staticgraph.checkpoint.storage import Checkpoint, read, write

__all__ = ["Checkpoint", "assign", "read", "replace_file", "write"]
