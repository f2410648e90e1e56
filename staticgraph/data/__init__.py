"""Labelled images from folders of pictures, IDX and ``.npz`` files, and shuffled batches."""

from staticgraph.data.batching import batches
from staticgraph.data.dataset import Dataset, load
from staticgraph.data.unlabelled import find_pictures, read_pictures

__all__ = ["Dataset", "batches", "find_pictures", "load", "read_pictures"]
