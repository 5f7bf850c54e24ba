"""Ties logs, spans and published events to the delivery being handled. Start with `context`."""
