"""A connection's events and handlers as an AsyncAPI 3 document. It touches no network."""

from eventbus.operations.asyncapi.document import document

__all__ = ["document"]
