"""The bus for Django's own test cases."""

import unittest
from typing import Any

from eventbus.testing.bus import Bus


class BusMixin:
    """Gives each test a new `self.bus`, from before its `setUp` until after its cleanups."""

    bus: Bus

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if unittest.TestCase in cls.__mro__[: cls.__mro__.index(BusMixin)]:
            raise TypeError(
                f"BusMixin has no effect after the test case. Write class {cls.__name__}"
                "(BusMixin, TestCase)."
            )

    def run(self, result: Any = None) -> Any:
        with Bus() as self.bus:
            return super().run(result)  # type: ignore[misc]

    def debug(self) -> None:
        with Bus() as self.bus:
            super().debug()  # type: ignore[misc]
