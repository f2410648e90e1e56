"""From the classes of a folder to its training, validation and test pictures."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from staticgraph.data.copies import picture_keys
from staticgraph.data.decoding import decode, summarize
from staticgraph.data.folders import Layout, some
from staticgraph.data.holdout import TEST_SHARE, held_out, leaked
from staticgraph.data.request import Request
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array


class PictureSet(NamedTuple):
    images: Array
    labels: Array
    files: tuple[str, ...]


class _Listing:
    """Every picture of a layout has a row. ``sets`` holds the rows of each set."""

    def __init__(self, location: Path, layout: Layout) -> None:
        self.location, self.layout = location, layout
        numbers = {name: number for number, name in enumerate(layout.class_names)}
        listed = [
            (split, numbers[name], path)
            for split, classes in layout.splits.items()
            for name, paths in classes.items()
            for path in paths
        ]
        splits, labels, files = zip(*listed, strict=True)
        self.labels = np.array(labels, np.int32)
        self.files = np.array(files, object)
        self.sets = {split: np.flatnonzero(np.array(splits) == split) for split in layout.splits}

    def leave_out(self, split: str, mask: Array, reason: str) -> None:
        rows = self.sets[split]
        self.sets[split] = rows[~mask]
        emptied = np.setdiff1d(self.labels[rows], self.labels[rows[~mask]])
        if mask.all() or (split == "train" and len(emptied)):
            name = self.layout.class_names[emptied[0]]
            raise FormatError(f"{self.location}: the {split} set has no picture of {name} but those that {reason}")

    def skip(self, failures: dict[int, FormatError], is_allowed: bool) -> None:
        first, *others = failures
        if not is_allowed:
            more = f"; {len(others):,} more cannot be used: {some(self.files[others].tolist())}" if others else ""
            way_out = "--skip-bad-files, or skip_bad_files=True in Python, leaves such files out"
            raise FormatError(f"{failures[first]}{more}; {way_out}")
        for split, rows in self.sets.items():
            self.leave_out(split, np.isin(rows, list(failures)), "cannot be used")
        self.layout.remarks += [f"skipped {error}" for error in failures.values()]

    def separate(self, keys: Array) -> None:
        """A picture that the folders put into two sets stays in the one that is scored later."""
        for split, later in (("train", "test"), ("train", "val"), ("val", "test")):
            if split not in self.sets or later not in self.sets:
                continue
            rows = self.sets[split]
            if (mask := leaked(self.labels, keys, rows, self.sets[later])).any():
                self.leave_out(split, mask, f"are in the {later} set too")
                copies = some(self.files[rows[mask]].tolist())
                self.layout.remarks.append(f"left copies of {later} pictures out of the {split} set: {copies}")

    def hold_out(self, keys: Array, request: Request) -> None:
        if "val" in self.sets and request.validation is not None:
            self.layout.remarks.append(f"{self.location}: has a validation folder, which is used in place of a share")
        for split, purpose, share in (("test", "test", TEST_SHARE), ("val", "validation", request.validation)):
            if split not in self.sets and share is not None:
                rows = self.sets["train"]
                aside = held_out(self.labels[rows], keys[rows], share, request, purpose, self.location)
                self.sets[split] = rows[aside]
                self.sets["train"] = rows[~aside]


def read_sets(location: Path, layout: Layout, request: Request) -> dict[str, PictureSet]:
    """What is left out is added to the layout's remarks."""
    listing = _Listing(location, layout)
    summaries, failures = summarize(location, listing.files.tolist())
    if failures:
        listing.skip(failures, request.skip_bad_files)
    keys = picture_keys(summaries["digest"], summaries["thumbnail"])
    if not request.split_by_position:
        listing.separate(keys)
    listing.hold_out(keys, request)
    # One set after the other, so that each is a view of the map and nothing is copied into memory.
    order = np.concatenate(list(listing.sets.values()))
    everything = decode(location, listing.files[order].tolist(), summaries[order], request)
    parts = np.split(everything, np.cumsum([len(rows) for rows in listing.sets.values()])[:-1])
    return {
        split: PictureSet(images, listing.labels[rows], tuple(listing.files[rows]))
        for (split, rows), images in zip(listing.sets.items(), parts, strict=True)
    }
