"""Django's choices, whose metaclass is not Python's own, as the type of an event's field."""

import msgspec
import pytest
from django.db import models
from packaging.version import Version

from eventbus import Event, Subscriber, publish


class Colour(models.TextChoices):
    RED = "red"


class Coats(models.IntegerChoices):
    TWO = 2


@pytest.mark.xfail(Version(msgspec.__version__) < Version("0.21"), reason="As the manual says.")
def test_choices_arrive_as_members(only_own_declarations, bus):
    class Painted(Event, aggregate="wall", key="colour", name="painted"):
        colour: Colour
        coats: Coats

    seen = []

    @Subscriber("painter").handler("wall")
    def look(event: Painted):
        seen.append((event.colour.label, event.coats.label))

    publish(Painted(colour=Colour.RED, coats=Coats.TWO))
    bus.drain()

    assert seen == [("Red", "Two")]
