"""The files that hold state, and whole functions."""

from staticgraph.checkpoint.container import read_function, write_function
from staticgraph.checkpoint.matching import check_match
from staticgraph.checkpoint.storage import Checkpoint, Service, encode, read

__all__ = ["Checkpoint", "Service", "check_match", "encode", "read", "read_function", "write_function"]
