"""Labelled images from folders of pictures, IDX and ``.npz`` files, and shuffled batches."""

from staticgraph.data.batching import batches
from staticgraph.data.dataset import Dataset, load

__all__ = ["Dataset", "batches", "load"]
