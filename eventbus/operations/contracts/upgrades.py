"""Runs a class's `upgrade` hook on made-up old payloads, to see which mismatches it mends.

Having a hook excuses nothing: subclasses inherit it, and it outlives the change it was made for.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from eventbus.formats.jsontext import ANY, dump
from eventbus.operations.contracts.comparison import compare_events
from eventbus.operations.contracts.lock import EventContract
from eventbus.operations.contracts.mismatches import Cause, Mismatch
from eventbus.operations.contracts.samples import ABSENT, PayloadBuilder, Step, is_made_up
from eventbus.operations.contracts.schema import ANY as ANY_SHAPE
from eventbus.operations.contracts.schema import NULL, ClassSchema, FieldSchema, Shape, shown
from eventbus.text import one_line

Hook = Callable[[dict[str, Any], str], Any]

_MOVED: Any = object()
_MOST_EXAMPLES = 50


def after_upgrade(
    hook: Hook, writer: EventContract, reader: EventContract, before: Sequence[Mismatch]
) -> list[Mismatch]:
    """Those of `before` that the hook leaves, and the mismatches that it makes itself."""
    if writer.classes[writer.root].positional:
        return list(before)  # Only an object is given to the hook.
    known = {mismatch.path: mismatch for mismatch in before}
    left: dict[str, Mismatch] = {}
    for payload, purpose in _payloads(writer, before):
        for mismatch in _trial(hook, writer, reader, payload, purpose, known):
            earlier = left.get(mismatch.path)
            if earlier is None or (earlier.doubtful and not mismatch.doubtful):
                left[mismatch.path] = mismatch
    return list(left.values())


def _payloads(
    writer: EventContract, mismatches: Sequence[Mismatch]
) -> Iterator[tuple[Any, Mismatch | None]]:
    for sparse in (False, True):
        yield PayloadBuilder(writer.classes, sparse=sparse).typical(writer.shape), None
    for mismatch in mismatches:
        if not mismatch.examples:
            yield PayloadBuilder(writer.classes).around(mismatch.steps), mismatch
        for example in mismatch.examples[:_MOST_EXAMPLES]:
            yield PayloadBuilder(writer.classes).around(mismatch.steps, example), mismatch


def _trial(
    hook: Hook,
    writer: EventContract,
    reader: EventContract,
    payload: Any,
    purpose: Mismatch | None,
    known: dict[str, Mismatch],
) -> Iterator[Mismatch]:
    try:
        returned = hook(ANY.decode(dump(payload)), writer.name)
        if not isinstance(returned, dict):
            raise TypeError(f"it returned {type(returned).__name__}, not the data")
        upgraded = msgspec.json.decode(dump(returned))
    except Exception as error:
        problem = f"upgrade() raises {one_line(repr(error))} for {shown(payload, 200)}."
        yield Mismatch(Cause.UPGRADE, problem, doubtful=_may_be_about_content(error))
        return

    def is_untouched(mismatch: Mismatch) -> bool:
        return bool(_value_at(payload, mismatch.steps) == _value_at(upgraded, mismatch.steps))

    if purpose is not None and is_untouched(purpose):
        yield _unmended(purpose)
    for mismatch in compare_events(_contract_of(upgraded, writer), reader):
        if mismatch.silent:
            continue
        if not is_untouched(mismatch):
            yield _made_by_hook(mismatch, _value_at(upgraded, mismatch.steps))
        elif mismatch.path in known and _value_at(upgraded, mismatch.steps) is ABSENT:
            yield _unmended(known[mismatch.path])


def _unmended(mismatch: Mismatch) -> Mismatch:
    return replace(mismatch, problem=f"{mismatch.problem} upgrade() does not change that.")


def _made_by_hook(mismatch: Mismatch, value: Any) -> Mismatch:
    if value is ABSENT:
        problem = "It is required, and is not in what upgrade() returns."
    else:
        problem = f"upgrade() returns {shown(value)} for it, which cannot be read."
    # Real text and numbers might have given the hook a result that can be read.
    doubtful = isinstance(value, str | int | float) and not isinstance(value, bool)
    return replace(mismatch, cause=Cause.UPGRADE, problem=problem, doubtful=doubtful)


def _may_be_about_content(error: Exception) -> bool:
    """True if real values might have passed; False if the hook mistakes the payload's shape."""
    if isinstance(error, KeyError):
        return any(map(is_made_up, error.args))
    return not isinstance(error, TypeError | AttributeError | NameError)


def _value_at(data: Any, steps: Sequence[Step]) -> Any:
    for step in steps:
        if data is ABSENT:
            return _MOVED
        try:
            data = data[step.key]
        except LookupError:
            data = ABSENT
        except TypeError:
            return _MOVED
    return data


def _contract_of(data: dict[str, Any], writer: EventContract) -> EventContract:
    """The contract of a writer that only ever writes `data`."""
    classes: dict[str, ClassSchema] = {}

    def shape_of(value: Any) -> Shape:
        if isinstance(value, dict):
            fields = tuple(FieldSchema.named(name, shape_of(item)) for name, item in value.items())
            classes[name := f"object {len(classes)}"] = ClassSchema(fields=fields)
            return Shape(type="class", ref=name)
        if isinstance(value, list):
            return Shape(type="tuple", of=tuple(map(shape_of, value)))
        if isinstance(value, float):
            return Shape(type="float", ge=value, le=value)
        return NULL if value is None else Shape(type="enum", values=(value,))

    root = shape_of(data).ref or ""
    key = writer.key if writer.key in data else None
    if writer.key is not None and key is None:
        # The record still has its key, from which the reader's key field is filled.
        key = writer.key
        field = writer.fields[key] if writer.fields[key].is_scalar else ANY_SHAPE
        classes[root] = ClassSchema(fields=(*classes[root].fields, FieldSchema.named(key, field)))
    return msgspec.structs.replace(writer, root=root, classes=classes, key=key)
