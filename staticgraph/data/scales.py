"""Noticing that only one of the training and the test images was scaled, which makes the score meaningless."""

from __future__ import annotations

import numpy as np

from staticgraph.data.formats import Stored
from staticgraph.errors import FormatError
from staticgraph.ir.origin import warn_user

SAMPLE_VALUES = 1 << 22
# With fewer, a narrow range may be chance.
ENOUGH_IMAGES, ENOUGH_VALUES = 8, 16


class _Values:
    """The range of all the images, and that of a typical one, which outliers and blank images do not move."""

    def __init__(self, stored: Stored) -> None:
        self.source, images = stored
        self.images, self.values = len(images), images.size
        rows = images.reshape(len(images), -1)
        lows, highs = rows.min(axis=1).astype(np.float64), rows.max(axis=1).astype(np.float64)
        self.low, self.high = lows.min(), highs.max()
        shown = highs > lows if (highs > lows).any() else slice(None)
        self.usual_low, self.usual_high = np.median(lows[shown]), np.median(highs[shown])
        sample = rows[:: 1 + rows.size // SAMPLE_VALUES].astype(np.float64)
        self.mean, self.deviation = sample.mean(), sample.std()

    @property
    def standardized(self) -> bool:
        return bool(abs(self.mean) < 0.1 and abs(self.deviation - 1) < 0.1)

    def dwarfs(self, other: _Values) -> bool:
        """As bytes do beside fractions of 1."""
        top = max(-other.low, other.high)
        known = other.values >= ENOUGH_VALUES or other.images >= ENOUGH_IMAGES
        return bool(known and 0 < 10 * top <= max(-self.usual_low, self.usual_high))

    def is_centred_unlike(self, other: _Values) -> bool:
        """Added noise makes values negative too, but only a little, and it leaves the mean alone."""
        moved = self.mean < other.mean / 2 or self.usual_low < -other.high / 2
        return bool(other.images >= ENOUGH_IMAGES and self.usual_low < 0 <= other.low < other.high and moved)

    def exceeds(self, other: _Values) -> bool:
        excess = max(other.low - self.usual_low, self.usual_high - other.high)
        return bool(other.images >= ENOUGH_IMAGES and 0 < (other.high - other.low) / 5 < excess)

    def __str__(self) -> str:
        return f"values from {self.low:.4g} to {self.high:.4g}"


def check_scaled_alike(train_images: Stored, test_images: Stored) -> None:
    """Refuse the marks of the usual scalings. Warn of a smaller difference, which may be meant."""
    train, test = _Values(train_images), _Values(test_images)
    found = f"{test.source}: has {test}, but {train.source} has {train}"
    apart = train.exceeds(test) or test.exceeds(train)
    rescaled = any(a.dwarfs(b) or a.is_centred_unlike(b) for a, b in ((train, test), (test, train)))
    if rescaled or (apart and train.standardized != test.standardized):
        raise FormatError(f"{found}; scale both alike")
    if apart:
        warn_user(f"{found}; check that both are scaled alike")
