"""Judges today's code against a lock file: this service's own, or another service's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import upgrade_of
from eventbus.formats.selection import read_alike
from eventbus.operations.contracts.comparison import compare_events
from eventbus.operations.contracts.findings import Finding, fix_for
from eventbus.operations.contracts.introspection import CurrentCode
from eventbus.operations.contracts.lock import EventContract, Lock, default_path
from eventbus.operations.contracts.mismatches import Cause, Mismatch
from eventbus.operations.contracts.upgrades import after_upgrade

_OUT_OF_ORDER = "Every reader may get one aggregate's events out of order."
_CATCH_UP_FIRST = "To change it, stop the publishers and let every subscriber catch up first."
_KEY_AS_TEXT = ("int", "str", "uuid", "enum")


def is_own(code: CurrentCode, path: Path, lock: Lock) -> bool:
    return lock.service == code.lock.service or path.resolve() == default_path().resolve()


def judge(code: CurrentCode, path: Path, lock: Lock, *, own: bool) -> list[Finding]:
    """Breaks come first. Raises `ConfigurationError` if the schemas are too deep to compare."""
    try:
        found = list(_against_own(code, lock) if own else _against_other(code, lock))
    except RecursionError:
        raise ConfigurationError(
            "E131",
            f"{path} cannot be compared: its classes are nested too deeply, or have no end.",
            "Restore it from version control, or write it again.",
        ) from None
    return sorted(dict.fromkeys(found), key=lambda each: (not each.is_break, each.event))


def _against_own(code: CurrentCode, lock: Lock) -> Iterator[Finding]:
    today = code.lock
    if lock.service != today.service:
        yield Finding(
            event="every event",
            who="Each subscriber gets a new consumer group, and repeats or misses events.",
            problem=f'The file is of the service "{lock.service}", and this is "{today.service}".',
            fix="Keep SERVICE, or keep each subscriber's place with group=. If the file is "
            "another service's, give it another name.",
        )
    for old in lock.events:
        if (new := _reader_of(old.name, old, today.events)) is None:
            yield _gone(old, lock, today)
            continue
        yield from _route_changes(old, new)
        yield from _forgotten_history(old, new, today)
        yield from _read_by_today(code, old, new, "events that are already published")
        if new.published is not False:
            yield from _key_changes(old, new)
            if _reader_of(new.name, new, lock.events) is None:
                yield _new_name(old, new)
    for new in today.events:
        if new.published is False:
            continue
        if upgrade_of(code.class_of(new)):
            yield from _read_by_today(code, new, new, "the events that it publishes")
        if deployed := _reader_of(new.name, new, lock.events):
            readers = f"The deployed code{_subscribers(deployed)}"
            trusts_upgrade = deployed.name != new.name
            yield from _written_by_today(new, deployed, readers, trusts_upgrade)


def _against_other(code: CurrentCode, other: Lock) -> Iterator[Finding]:
    today, service = code.lock, f'The service "{other.service}"'
    for ours, theirs in _pairs(today, other):
        readers = f"{service}{_subscribers(theirs)}"
        found = list(_disagreements(ours, theirs, readers))
        if ours.name in theirs.names:
            found += _written_by_today(ours, theirs, readers, True)
        yield from _if_published(found, ours, "this service")
    for theirs, ours in _pairs(other, today):
        found = list(_disagreements(theirs, ours, f"Today's code{_subscribers(ours)}"))
        if theirs.name in ours.names:
            # It may well be another reader, which declares only the fields that it needs.
            may_only_read = theirs.published is None and bool(theirs.handled_by)
            events = f'the events of "{other.service}"'
            found += _read_by_today(code, theirs, ours, events, may_only_read)
        yield from _if_published(found, theirs, f'"{other.service}"')
    yield from _never_written(today, other, service)


def _reader_of(
    name: str, written: EventContract, among: Sequence[EventContract]
) -> EventContract | None:
    """The event that goes by this name on the same topic, or else is plainly meant to."""
    named = [each for each in among if name in each.names]
    related = [each for each in named if each.topics & written.topics]
    related += [each for each in named if each.aggregate == written.aggregate]
    related += [each for each in named if each.root == written.root]
    return next(iter(related), None)


def _pairs(writer: Lock, reader: Lock) -> Iterator[tuple[EventContract, EventContract]]:
    """Each event that `writer` may publish, with the one that `reader` handles for it."""
    handled = [each for each in reader.events if each.handled_by]
    for written in writer.events:
        read = _reader_of(written.name, written, handled)
        if read is None:
            read = next((each for each in handled if _is_renamed(each, written, writer)), None)
        if read and (not read.published if written.published is None else written.published):
            yield written, read


def _is_renamed(read: EventContract, written: EventContract, writer: Lock) -> bool:
    """Whether the reader waits for this event under a name that the writer does not use."""
    if not read.topics & written.topics:
        return False
    if not {*read.names}.isdisjoint(written.aliases):
        return True
    still_written = any(each.name in read.names for each in writer.events)
    return read.root == written.root and not still_written


def _if_published(found: Sequence[Finding], written: EventContract, who: str) -> Iterator[Finding]:
    for finding in found:
        if written.published is None:
            hint = f'If {who} does not publish "{written.aggregate}", say so in its PUBLISHES.'
            finding = replace(finding, fix=f"{finding.fix} {hint}")
        yield finding


def _read_by_today(
    code: CurrentCode,
    writer: EventContract,
    reader: EventContract,
    events: str,
    may_only_read: bool = False,
) -> Iterator[Finding]:
    mismatches = compare_events(writer, reader)
    if hook := upgrade_of(code.class_of(reader)):
        mismatches = after_upgrade(hook, writer, reader, mismatches)
    for mismatch in mismatches:
        fix = fix_for(mismatch, today_reads=True)
        if mismatch.doubtful and mismatch.cause is Cause.UPGRADE:
            fix = (
                "The values were made up, so real ones may pass. Test upgrade() with a real event."
            )
        is_unsure = mismatch.doubtful or (may_only_read and mismatch.cause is Cause.MISSING)
        readers = f"Today's code{_subscribers(reader)}"
        yield _finding(reader, mismatch, readers, events, fix, is_break=not is_unsure)


def _written_by_today(
    writer: EventContract, reader: EventContract, readers: str, trusts_upgrade: bool
) -> Iterator[Finding]:
    """A lock file holds no code, so its reader's `upgrade` can be trusted but not run."""
    may_upgrade = reader.upgrade and trusts_upgrade
    for mismatch in compare_events(writer, reader):
        fix = fix_for(mismatch, today_reads=False)
        is_unsure = may_upgrade or mismatch.doubtful
        if may_upgrade:
            fix = f"See that the reader's upgrade() converts it. If it does not: {fix}"
        events = "the events that today's code publishes"
        yield _finding(writer, mismatch, readers, events, fix, is_break=not is_unsure)


def _finding(
    event: EventContract, mismatch: Mismatch, readers: str, events: str, fix: str, *, is_break: bool
) -> Finding:
    if is_break:
        harm = "silently reads a wrong value from" if mismatch.silent else "cannot read"
    else:
        harm = "may read a wrong value from" if mismatch.silent else "may be unable to read"
    return Finding(
        event=event.name,
        field=mismatch.path,
        who=f"{readers} {harm} {events}.",
        problem=mismatch.problem,
        fix=fix,
        is_break=is_break,
    )


def _gone(old: EventContract, lock: Lock, today: Lock) -> Finding:
    who = f"Today's code{_subscribers(old)} passes over the events that are already published."
    added = [new for new in today.events if _reader_of(new.name, new, lock.events) is None]
    successors = [new for new in today.events if new.name in old.aliases]
    successors += [new for new in added if new.root == old.root]
    successors += [new for new in added if new.topics & old.topics and new.fields == old.fields]
    if successors:
        return Finding(
            event=old.name,
            who=who,
            problem=f'It has been renamed to "{successors[0].name}", which has no alias for it.',
            fix=f'Keep name="{old.name}", or add it to aliases=.',
        )
    return Finding(
        event=old.name,
        who=who,
        problem="No class has this name any more.",
        fix="If it has a new name, add the old one to aliases=. Otherwise stop publishing it, and "
        "keep its class until neither the topic nor a dead letter has one.",
    )


def _new_name(old: EventContract, new: EventContract) -> Finding:
    readers = f"The deployed code{_subscribers(old)}" if old.handled_by else "Any reader elsewhere"
    how = "with a class for each name"
    # An alias would have the old class read the new shape.
    if not new.upgrade:
        how = f'with name="{old.name}", aliases=["{new.name}"], or {how}'
    return Finding(
        event=new.name,
        who=f"{readers} passes over the events that today's code publishes, until it has the name.",
        problem=f'It was named "{old.name}".',
        fix=f"First deploy every reader {how}. Then publish the new name.",
        is_break=bool(old.handled_by),
    )


def _forgotten_history(old: EventContract, new: EventContract, today: Lock) -> Iterator[Finding]:
    readers = f"Today's code{_subscribers(new)}"
    for alias in old.aliases:
        if _reader_of(alias, new, today.events) is None:
            yield Finding(
                event=new.name,
                who=f'{readers} passes over events that are published as "{alias}".',
                problem="That alias is gone.",
                fix="Keep it until nothing publishes it, and neither the topic nor a dead letter "
                "has one.",
            )
    if old.upgrade and not new.upgrade:
        yield Finding(
            event=new.name,
            who=f"{readers} cannot read the events that upgrade() converted.",
            problem="upgrade() is gone.",
            fix="Keep it until neither the topic nor a dead letter has an event that needs it.",
        )


def _route_changes(old: EventContract, new: EventContract) -> Iterator[Finding]:
    shared = sorted(old.connections.keys() & new.connections.keys())
    for before, after in ((old.connections[each], new.connections[each]) for each in shared):
        if before.topic != after.topic:
            yield Finding(
                event=new.name,
                who=f"{_OUT_OF_ORDER} One that reads only one of the topics misses events.",
                problem=f'Its topic was "{before.topic}", and is "{after.topic}".',
                fix=f'Keep the topic, with "TOPIC": "{before.topic}" in AGGREGATES. '
                f"{_CATCH_UP_FIRST}",
            )
        if before.key_type != after.key_type and new.published is not False:
            yield Finding(
                event=new.name,
                who=_OUT_OF_ORDER,
                problem=f'Its KEY_TYPE was "{before.key_type}", and is "{after.key_type}", which '
                "moves each aggregate to another partition.",
                fix=f"Keep the KEY_TYPE. {_CATCH_UP_FIRST}",
            )
        if not read_alike(before.format, after.format):
            yield Finding(
                event=new.name,
                who="Neither today's code nor the deployed code can read the other's records.",
                problem=f'Its format was "{before.format}", and is "{after.format}".',
                fix=f"Keep the format. {_CATCH_UP_FIRST}",
            )


def _key_changes(old: EventContract, new: EventContract) -> Iterator[Finding]:
    if old.key is None or new.key is None or not new.is_keyed_by(old.key):
        if old.key != new.key:
            yield Finding(
                event=new.name,
                field=new.key or old.key or "",
                who=_OUT_OF_ORDER,
                problem=f"Its key was {_key_of(old)}, and is {_key_of(new)}.",
                fix=f"Keep the key. {_CATCH_UP_FIRST}",
            )
        return
    before, after = old.fields[old.key], new.fields[new.key]
    if before.type != after.type and not {before.type, after.type} <= {*_KEY_AS_TEXT}:
        yield Finding(
            event=new.name,
            field=new.key,
            who=_OUT_OF_ORDER,
            problem=f"Its key's type was {before}, and is {after}, which may be spelled otherwise.",
            fix=f"Keep the key's type. {_CATCH_UP_FIRST}",
        )


def _disagreements(written: EventContract, read: EventContract, readers: str) -> Iterator[Finding]:
    """How two services differ about an event, apart from its data."""
    if written.name not in read.names:
        yield Finding(
            event=written.name,
            who=f"{readers} passes over these events.",
            problem=f'It is published as "{written.name}", and handled as "{read.name}".',
            fix=f'Deploy the reader with aliases=["{written.name}"] before anything publishes it.',
        )
    if not written.topics & read.topics:
        yield Finding(
            event=written.name,
            who=f"{readers} never gets these events, or gets them out of order.",
            problem=f'It is published to the topic "{min(written.topics)}", and read from '
            f'"{min(read.topics)}".',
            fix='Give both services the same "TOPIC" in AGGREGATES.',
        )
    elif not any(
        read_alike(source.format, target.format)
        for source in written.connections.values()
        for target in read.connections.values()
        if source.topic == target.topic
    ):
        yield Finding(
            event=written.name,
            who=f"{readers} may be unable to read these records.",
            problem="The two services have different formats for its topic.",
            fix='Give both the same "FORMAT" in AGGREGATES.',
            is_break=False,
        )
    key_types = {route.key_type for route in written.connections.values()}
    # With "string", which is the default, a reader tells each key's type by its bytes.
    wanted = {route.key_type for route in read.connections.values()}
    if "string" not in wanted and key_types.isdisjoint(wanted):
        yield Finding(
            event=written.name,
            who=f"{readers} may misread these records' keys.",
            problem=f'Its KEY_TYPE is "{min(key_types)}" for the writer, and "{min(wanted)}" '
            "for the reader.",
            fix='Give both the same "KEY_TYPE" in AGGREGATES.',
        )
    # A reader's key field that is not written is filled from the record's key, whatever that is.
    relies_on_key = read.key is not None and any(map(read.is_keyed_by, written.fields))
    if relies_on_key and not (written.key is not None and read.is_keyed_by(written.key)):
        yield Finding(
            event=written.name,
            field=read.key or "",
            who=f"{readers} may get one aggregate's events out of order.",
            problem=f"Its key is {_key_of(written)} for the writer, and {_key_of(read)} for the "
            "reader.",
            fix=f"Give both the same key=. {_CATCH_UP_FIRST}",
        )


def _never_written(today: Lock, other: Lock, service: str) -> Iterator[Finding]:
    """What the other service handles on a topic of ours, but no class here writes."""
    ours = [each for each in today.events if each.published is not False]
    matched = [read for _, read in _pairs(today, other)]
    for read in other.events:
        if not read.handled_by or read.published or read in matched:
            continue
        if any(each.topics & read.topics for each in ours):
            yield Finding(
                event=read.name,
                who=f"{service}{_subscribers(read)} may wait for events that never come.",
                problem="It handles this event, and no class here publishes it.",
                fix="If it has been renamed, deploy that service with the new name in aliases= "
                "first. If it is yet to come, or another service publishes it, do nothing.",
                is_break=False,
            )


def _subscribers(event: EventContract) -> str:
    return f" ({', '.join(event.handled_by)})" if event.handled_by else ""


def _key_of(event: EventContract) -> str:
    return "none" if event.key is None else f'"{event.key}"'
