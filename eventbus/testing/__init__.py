"""Tests handlers without a broker: see docs/guides/testing.md.

Start with `bus`. It steps the real outbox, `schedules` and each `subscriber`'s engine by hand.
"""

from eventbus.testing.bus import Bus, BusMixin
from eventbus.testing.schedules import Scheduled

__all__ = ["Bus", "BusMixin", "Scheduled"]
