"""Testing without a broker: see docs/testing.md."""

from eventbus.testing.bus import Bus
from eventbus.testing.mixin import BusMixin
from eventbus.testing.schedules import Scheduled

__all__ = ["Bus", "BusMixin", "Scheduled"]
