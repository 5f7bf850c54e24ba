"""Wire formats, chosen by the aggregate's `FORMAT`."""

import functools

from eventbus.conf import Connection
from eventbus.formats.cloudevents import write_binary
from eventbus.formats.detection import Detecting
from eventbus.ports.format import Format


@functools.cache
def format_for(connection: Connection, aggregate_type: str) -> Format:
    return Detecting(write_binary, connection.limits)
