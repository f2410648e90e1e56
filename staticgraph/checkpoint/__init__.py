"""The files that hold state."""

from staticgraph.checkpoint.files import replace_file
from staticgraph.checkpoint.matching import check_match
from staticgraph.checkpoint.storage import Checkpoint, Service, encode, read

__all__ = ["Checkpoint", "Service", "check_match", "encode", "read", "replace_file"]
