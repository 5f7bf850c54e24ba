"""Replaying a dead letter with corrected data."""

import difflib
import hashlib
from typing import Any, NamedTuple

import msgspec
from django.db import transaction

from eventbus.conf import Connection
from eventbus.consumer.history import HistoryReader
from eventbus.consumer.router import UNREADABLE
from eventbus.core.records import Partition, Record
from eventbus.core.work import Delivery
from eventbus.declare.events import Event, aggregate_id_of
from eventbus.executors.arguments import Arguments
from eventbus.formats import format_for
from eventbus.formats.base import UNTYPED, DecodeError
from eventbus.formats.payloads import untyped_error, with_data
from eventbus.models import AffectedEvent, DeadLetter
from eventbus.operations.action_log import ActionLog
from eventbus.operations.actions import copies
from eventbus.operations.actions.repair_requests import older_consumers
from eventbus.operations.health.dead_letters import FAILING
from eventbus.operations.health.subscribers import OperationRefused, known_subscribers
from eventbus.store.claims import Claim
from eventbus.text import counted, printable

State = DeadLetter.State
MOST_BYTES = 512 << 10
_MOST_LINES_COMPARED = 5000


class DiffLine(NamedTuple):
    sign: str
    """ "+", "-", " ", or "@" where equal lines are left out."""
    text: str


class CheckedEdit(NamedTuple):
    data: bytes
    diff: list[DiffLine]
    warnings: list[str]


class DeadLetterEditor:
    """It edits the event's data, as JSON, whatever format the record is in.

    Where the handler gets no event, because the record is undecodable or it takes records, it
    edits the record's value. Everything may raise `OperationRefused` or `BrokerError`.
    """

    def __init__(self, letter: DeadLetter, connection: Connection) -> None:
        self.letter = letter
        if not (letter.state == State.FAILED or letter.is_retrying):
            raise OperationRefused(f"{letter.pk} has not failed: it is waiting for its turn.")
        config = next((c for c in known_subscribers() if c.group == letter.group), None)
        if config is None or letter.topic not in config.topics:
            raise OperationRefused(f'No subscriber of this code reads it as "{letter.group}".')
        if older := older_consumers(config):
            raise OperationRefused(
                f"The consumer {older[0]} runs an earlier release, which cannot run an edit. "
                "Finish the deploy first."
            )
        self._connection, self._config = connection, config
        self._handlers = {each.name: each for each in config.topics[letter.topic]}
        self._delivery = self._own_delivery()
        if self._delivery is not None and not self._delivery.message.unreadable:
            self.original: bytes = self._delivery.message.data or b""
        else:
            self.original = letter.record.value or b""

    @property
    def edits_value(self) -> bool:
        return self._delivery is None

    @property
    def present(self) -> bytes:
        """What a replay would use now."""
        edited = self.letter.edited_data
        return self.original if edited is None else bytes(edited)

    @property
    def text(self) -> str:
        """`present`, for a form."""
        if len(self.present) > MOST_BYTES:
            raise OperationRefused(f"It is too large to edit: the limit is {MOST_BYTES >> 10} KiB.")
        return as_text(self.present)

    def check(self, text: str) -> CheckedEdit:
        """Decodes the edit as the consumer will."""
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise OperationRefused("The data is not valid UTF-8.") from None
        if len(data) > MOST_BYTES:
            raise OperationRefused(f"The data is larger than the limit of {MOST_BYTES >> 10} KiB.")
        try:
            if self._delivery is not None:
                data, warnings = self._check_data(self._delivery, data)
            else:
                warnings = self._check_value(data)
        except DecodeError as error:
            raise OperationRefused(printable(str(error), 1000)) from None
        if not (lines := diff(self.present, data)):
            warnings = ["Nothing is changed."]
        return CheckedEdit(data, lines, warnings)

    def replay(self, edit: CheckedEdit, log: ActionLog) -> str:
        """Returns the summary of the log's entry, which keeps the original."""
        letter, table = self.letter, DeadLetter.objects.using(self._connection.database)
        row = table.filter(FAILING, pk=letter.pk, identity=letter.identity)
        event = copies.with_copy(letter, None)
        event.edited_data = edit.data
        summary = f"Edited and replayed dead letter {letter.pk}"
        with transaction.atomic(table.db):
            if self.edits_value:
                changed = row.filter(state=State.FAILED).update(**self._new_value(edit.data))
            else:
                new_data = {"edited_data": edit.data, "index": ~letter.event_index}
                if changed := row.update(**new_data):
                    table.filter(pk__in=self._other_deliveries()).update(**new_data)
            if not changed:
                raise OperationRefused("It has been replayed or discarded meanwhile.")
            table.filter(pk=letter.pk).update(state=State.REPLAYED, retried_at=None)
            log.record(summary, "", letter.subscriber, [event])
        return summary

    def _own_delivery(self) -> Delivery | None:
        """None if the handler is given no event."""
        letter = self.letter
        handler = next((h for h in self._handlers.values() if letter.handler in h.names), None)
        is_subscription = not self._config.is_declared
        if letter.handler == UNREADABLE or is_subscription:
            return None
        if handler is not None and handler.signature.shape == "record":
            return None
        for each in HistoryReader(self._config).deliveries(letter.record):
            if handler and (each.index, each.handler) == (letter.event_index, handler.name):
                return each
        raise OperationRefused(
            f"{letter.handler} no longer takes this event, so it cannot be checked."
        )

    def _check_data(self, delivery: Delivery, data: bytes) -> tuple[bytes, list[str]]:
        try:
            data = msgspec.json.format(data, indent=-1)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise OperationRefused(f"The data is not JSON. {error}.") from None
        if not data.startswith(b"{"):
            raise OperationRefused(
                "The data must be a JSON object, with all of the event's fields."
            )
        event = self._decoded(delivery, data)
        try:
            before = self._decoded(delivery, self.present)
        except DecodeError:
            before = None
        key = _key_of(event)
        if key is not None and key not in (delivery.message.aggregate_id, _key_of(before)):
            raise OperationRefused(
                f"The edit moves the event to the aggregate {printable(key, 100)!r}, whose order "
                "it would ignore. Discard it, and publish a new event."
            )
        warnings = []
        if event == before:
            warnings.append("The handler will get an equal event. Is a field's name misspelt?")
        if others := len(self._other_deliveries()):
            warnings.append(
                f"The event is held for {counted(others, 'more handler')}, with the same edit."
            )
        return data, warnings

    def _decoded(self, delivery: Delivery, data: bytes) -> Any:
        edited = msgspec.structs.replace(delivery, message=with_data(delivery.message, data))
        return self._arguments(delivery).event(edited)

    def _arguments(self, delivery: Delivery) -> Arguments:
        return Arguments(self._handlers[delivery.handler], self._connection.tenant_header)

    def _check_value(self, value: bytes) -> list[str]:
        if self.letter.handler != UNREADABLE:
            return ["Its handler takes undecoded records, so the new value has not been checked."]
        record = self._record_with(value)
        aggregate = next(iter(self._handlers.values())).aggregate
        deliveries = HistoryReader(self._config).deliveries(record)
        for message in format_for(self._connection, aggregate).read(record):
            if message.type == UNTYPED and any(d.handler == UNREADABLE for d in deliveries):
                raise untyped_error(message)
        for each in deliveries:
            self._arguments(each).build(each)
        return [] if deliveries else ["No handler takes the edited event, so nothing will run."]

    def _record_with(self, value: bytes) -> Record:
        record = self.letter.record
        return msgspec.structs.replace(
            record, value=value, size=len(record.key or b"") + len(value)
        )

    def _new_value(self, value: bytes) -> dict[str, object]:
        letter, record = self.letter, self._record_with(value)
        partition = Partition(letter.topic, letter.partition)
        claim = Claim(letter.subscriber, letter.group, partition, self._connection.database)
        key = claim.delivery_id(Delivery(letter.handler, "", record, None, letter.event_index))
        return {"value": value, "size": record.size, "identity": key}

    def _other_deliveries(self) -> list[int]:
        """The rows of the same event that the dead letter holds."""
        letter = self.letter
        rows = DeadLetter.objects.using(self._connection.database).filter(
            lane_id=letter.lane_id,
            offset=letter.offset,
            index__in=(letter.event_index, ~letter.event_index),
            step__gt=letter.step,
            state=State.HELD,
        )
        return list(rows.values_list("pk", flat=True))


def logged_diff(event: AffectedEvent, connection: Connection, timeout: float) -> list[DiffLine]:
    """What an edit changed. It is empty for the log's other events."""
    letter = copies.row_of(event)
    if event.edited_data is None or not isinstance(letter, DeadLetter):
        return []
    before = letter.edited_data or copies.shown_event(letter, connection, timeout).data
    return diff(bytes(before or b""), bytes(event.edited_data))


def digest(before: bytes, text: str) -> str:
    """Tells a form whether the diff that it has shown is of this very edit."""
    return hashlib.sha256(before + b"\0" + text.encode(errors="replace")).hexdigest()


def as_text(data: bytes) -> str:
    """Indented if it is JSON. Its numbers keep every digit."""
    try:
        return msgspec.json.format(data, indent=2).decode()
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return data.decode(errors="backslashreplace").replace("\0", "\\x00")


def diff(before: bytes, after: bytes) -> list[DiffLine]:
    old, new = as_text(before).splitlines(), as_text(after).splitlines()
    if max(len(old), len(new)) > _MOST_LINES_COMPARED:
        # The comparison takes quadratic time, so what is equal at both ends is cut off first.
        old, new = _without_equal_start(old, new)
        old, new = (each[::-1] for each in _without_equal_start(old[::-1], new[::-1]))
        old, new = old[:_MOST_LINES_COMPARED], new[:_MOST_LINES_COMPARED]
    lines = list(difflib.unified_diff(old, new, lineterm="", n=5))[3:]
    return [
        DiffLine(line[0], "" if line[0] == "@" else printable(line[1:], 2000)) for line in lines
    ]


def _without_equal_start(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    pairs = enumerate(zip(old, new, strict=False))
    first = next((number for number, (a, b) in pairs if a != b), min(len(old), len(new)))
    return old[first:], new[first:]


def _key_of(event: object) -> str | None:
    return aggregate_id_of(event) if isinstance(event, Event) else None
