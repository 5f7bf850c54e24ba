"""CloudEvents 1.0 in binary mode."""

from collections.abc import Sequence

from eventbus.core.records import Headers, Record
from eventbus.formats.context import key_text
from eventbus.ports.format import DecodeError, Draft, Message


class CloudEvents:
    def read(self, record: Record) -> Sequence[Message]:
        headers = dict(record.headers)

        def text(name: str) -> str:
            if not (value := headers.get(name)):
                raise DecodeError(f"The header {name} is missing.")
            return value.decode(errors="backslashreplace")

        time = text("ce_time") if headers.get("ce_time") else None
        data = record.value or None
        key = key_text(record.key)
        return (Message(text("ce_type"), key, data, text("ce_id"), text("ce_source"), time),)

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        headers = {
            **draft.headers,
            "ce_specversion": "1.0",
            "ce_id": draft.id,
            "ce_source": draft.source,
            "ce_type": draft.type,
            "ce_time": draft.time.isoformat(),
            "ce_correlationid": draft.correlation_id,
            "ce_causationid": draft.causation_id,
            "content-type": "application/json",
        }
        return draft.data, [(k, v.encode()) for k, v in headers.items() if v is not None]
