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
    # Only for a run that was stored with such a split, in which copies may fall apart.
    splits_by_position: bool = False
    longest_side: int = 64  # Of pictures for which no size is given.

    def usual_size(self, height: int, width: int) -> tuple[int, int]:
        """That of a typical picture, shrunk to fit."""
        factor = min(1, self.longest_side / max(height, width))
        return max(1, round(height * factor)), max(1, round(width * factor))
