"""How a data set is to be read."""

from __future__ import annotations

from dataclasses import dataclass

LARGEST_SIDE = 4096


@dataclass(frozen=True)
class Request:
    """The arguments of ``load``, once they are checked."""

    channels: str | None = None
    keep_bytes: bool = False
    image_size: tuple[int, int] | None = None
    colour: bool | None = None
    validation: float | None = None
    seed: int = 0
    skip_bad_files: bool = False
    split_by_position: bool = False
    picture_size: tuple[int, int] | None = None  # Of pictures, where image_size is None.
    longest_side: int = 64  # Of pictures for which neither is given.

    def size_of_pictures(self, height: int, width: int) -> tuple[int, int]:
        """The size that was asked for, or else that of a typical picture, shrunk to fit."""
        if size := self.image_size or self.picture_size:
            return size
        factor = min(1, self.longest_side / max(height, width))
        return max(1, round(height * factor)), max(1, round(width * factor))
