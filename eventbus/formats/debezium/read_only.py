"""What the formats that only Debezium writes have in common."""

from eventbus.core.records import Headers
from eventbus.declare.errors import ConfigurationError
from eventbus.formats.base import Draft


class ReadOnlyFormat:
    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        raise ConfigurationError(
            "E033",
            f'"{draft.type}" cannot be published: only Debezium writes the "FORMAT" of '
            f'"{draft.aggregate_type}".',
            "Write to the table that it watches, or publish to another aggregate.",
        )
