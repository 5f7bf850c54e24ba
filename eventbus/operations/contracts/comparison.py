"""Finds what one schema may write that another cannot read, or reads as something else.

It follows `formats/coercion.py` through objects and arrays, and leaves names and single values to
the real decoder. A property test holds the two together.
"""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from msgspec import UNSET

from eventbus.formats.names import AmbiguousName
from eventbus.operations.contracts.lock import EventContract
from eventbus.operations.contracts.mismatches import Cause, Mismatch, both_types
from eventbus.operations.contracts.probes import REFUSED, matching_names, probe_for
from eventbus.operations.contracts.samples import (
    ABSENT,
    LONGEST,
    PayloadBuilder,
    Step,
    key_samples,
)
from eventbus.operations.contracts.scalars import compare_scalar, has_other_pattern
from eventbus.operations.contracts.schema import (
    ANY,
    Classes,
    FieldSchema,
    Shape,
    listed,
    shown,
)

MOST_IN_A_CLASS = 100

_ANY_JSON = (
    *(Shape(type=name) for name in ("str", "int", "float", "bool", "null")),
    Shape(type="list", of=(ANY,)),
    Shape(type="dict", of=(Shape(type="str"), ANY)),
)


@dataclass(frozen=True)
class _ArrayLayout:
    """A list, set, tuple or positional class: some fixed positions, and then any number more."""

    positions: Sequence[Shape]
    rest: Shape | None
    shortest: int
    longest: float

    def at(self, index: int) -> Shape | None:
        return self.positions[index] if index < len(self.positions) else self.rest


def compare_events(writer: EventContract, reader: EventContract) -> list[Mismatch]:
    """All that the reader's class, without its `upgrade`, gets wrong in the writer's data."""
    return _SchemaComparison(writer.classes, reader.classes).of_event(writer, reader)


class _SchemaComparison:
    """Compares the classes of one writer's event with those of one reader's.

    In each method, `exact` says that the value lies where nothing is coerced and no other
    spelling is tried, which is so inside a positional class.
    """

    def __init__(self, written: Classes, read: Classes) -> None:
        self._written = written
        self._read = read
        self._compared: dict[tuple[str, str, bool], list[Mismatch]] = {}

    def of_event(self, writer: EventContract, reader: EventContract) -> list[Mismatch]:
        is_positional = any(each.classes[each.root].positional for each in (writer, reader))
        if is_positional or writer.key is None or reader.key is None:
            return list(self._compare(writer.shape, reader.shape, False))
        key = (writer.fields[writer.key], reader.key)
        found = self._object_as_class(writer.shape, reader.shape, False, key)
        return list(islice(found, MOST_IN_A_CLASS))

    def _compare(self, writer: Shape, reader: Shape, exact: bool) -> Iterator[Mismatch]:
        if reader.type == "any":
            return
        for option in _ANY_JSON if writer.type == "any" else writer.options:
            if option.is_scalar:
                found = list(compare_scalar(option, reader, exact))
            else:
                found = list(self._container(option, reader, exact))
            if found and writer.type == "any":
                examples = tuple(value for each in found for value in each.examples)
                yield Mismatch(Cause.TYPE, f"{both_types(writer, reader)}.", examples)
                return
            yield from found

    def _container(self, writer: Shape, reader: Shape, exact: bool) -> Iterator[Mismatch]:
        is_array = self._is_array(writer, self._written)
        candidates = [
            option
            for option in reader.options
            if not option.is_scalar and self._is_array(option, self._read) == is_array
        ]
        if len(candidates) > 1:
            yield from self._tagged(writer, candidates, exact)
        elif candidates:
            yield from self._pair(writer, candidates[0], exact)
        else:
            yield self._wrong_container(writer, f"{both_types(writer, reader)}.")

    def _tagged(self, writer: Shape, members: Sequence[Shape], exact: bool) -> Iterator[Mismatch]:
        """Only tagged structs can share a union, and the tag chooses among them."""
        classes = [self._read[member.ref] for member in members if member.ref is not None]
        by_tag = {self._read[each.ref].tag: each for each in members if each.ref is not None}
        tag = None
        if self._is_array(writer, self._written):
            tag = self._layout(writer, self._written, reads=False).at(0)
        elif writer.ref is not None and classes:
            fields = self._written[writer.ref].written_fields
            tag = next(
                (f for f in fields if f.name == classes[0].tag_field and not f.omitted), None
            )
        wanted = " | ".join(map(str, members))
        if tag is None or tag.type != "enum" or tag.nullable:
            yield self._wrong_container(
                writer, f"It is written without a tag, and read as {wanted}."
            )
            return
        for value in tag.values:
            if value in by_tag:
                yield from self._pair(writer, by_tag[value], exact, is_chosen=True)
            else:
                problem = f"The tag {shown(value)} may be written, and none of {wanted} has it."
                yield replace(self._wrong_container(writer, problem), cause=Cause.UNKNOWN_VALUE)

    def _pair(
        self, writer: Shape, reader: Shape, exact: bool, is_chosen: bool = False
    ) -> Iterable[Mismatch]:
        """Compares two arrays or two objects, each pair of classes only once."""
        if self._is_array(writer, self._written):
            found = self._array(writer, reader, exact, is_chosen)
        elif reader.ref is None:
            found = self._object_as_dict(writer, reader, exact)
        elif writer.ref is None:
            found = self._dict_as_class(writer, reader, exact)
        else:
            found = self._object_as_class(writer, reader, exact, is_chosen=is_chosen)
        if writer.ref is None and reader.ref is None:
            return found
        pair = (writer.ref or repr(writer), reader.ref or repr(reader), exact)
        if pair not in self._compared:
            # A class that holds itself finds this empty list, which ends the recursion.
            self._compared[pair] = []
            self._compared[pair] = list(islice(found, MOST_IN_A_CLASS))
        return self._compared[pair]

    def _object_as_class(
        self,
        writer: Shape,
        reader: Shape,
        exact: bool,
        key: tuple[Shape, str] | None = None,
        is_chosen: bool = False,
    ) -> Iterator[Mismatch]:
        """`key` is the type of the record's key, and the reader's field that it can fill."""
        assert writer.ref is not None and reader.ref is not None
        cls = self._read[reader.ref]
        unread = {field.name: field for field in self._written[writer.ref].written_fields}
        if cls.tag_field in unread:
            tag = unread.pop(cls.tag_field)
            if not is_chosen:
                found = self._compare(tag, cls.written_fields[0], True)
                yield from _inside(writer, tag.name, found)
        declared = [field.name for field in cls.fields]
        sources = {name: name for name in declared if name in unread}
        if not exact:
            try:
                sources = matching_names(list(unread), declared)
            except AmbiguousName as error:
                yield Mismatch(Cause.AMBIGUOUS, f"{error}.")
                return
        written, unfilled = dict(unread), []
        for field in cls.fields:
            if field.name in sources:
                source = written[sources[field.name]]
                unread.pop(source.name, None)
                yield from _inside(writer, source.name, self._field(source, field, exact))
            elif key is not None and field.name == key[1] and field.required:
                yield from _inside(writer, field.name, self._compare(key[0], field, exact))
            else:
                unfilled.append(field)
        renames = self._renames(list(unread.values()), unfilled)
        for field in unfilled:
            is_refused = _needs_a_value(field, exact)
            rename = renames.get(field.name)
            if rename and not (rename.doubtful and is_refused):
                yield from _inside(writer, field.name, [replace(rename, silent=not is_refused)])
            elif is_refused:
                missing = Mismatch(Cause.MISSING, "It is required, but not written.", (ABSENT,))
                yield from _inside(writer, field.name, [missing])
        if cls.closed:
            for name in unread:
                problem = "It is written, and the reader refuses fields that it does not know."
                yield from _inside(writer, name, [Mismatch(Cause.UNKNOWN_FIELD, problem)])

    def _field(self, writer: FieldSchema, reader: FieldSchema, exact: bool) -> Iterator[Mismatch]:
        yield from self._field_value(writer, reader, exact)
        if not writer.omitted:
            return
        if _needs_a_value(reader, exact):
            yield Mismatch(Cause.MISSING, "It is required, but may be left out.", (ABSENT,))
        else:
            yield from _other_default(writer, reader)

    def _field_value(self, writer: Shape, reader: FieldSchema, exact: bool) -> Iterator[Mismatch]:
        for found in self._compare(writer, reader, exact):
            is_null = not found.steps and found.examples == (None,)
            if is_null and not exact and not reader.required:
                if reader.default is not None:
                    problem = "It may be written as null, which is read as the default."
                    yield Mismatch(Cause.TYPE, problem, (None,), silent=True)
            else:
                yield found

    def _renames(
        self, unread: Sequence[FieldSchema], unfilled: Sequence[FieldSchema]
    ) -> dict[str, Mismatch]:
        """Pairs fields that go with fields that appear: by their types, and then by their names."""
        pairs = []
        for old, new in product(unread[:MOST_IN_A_CLASS], unfilled[:MOST_IN_A_CLASS]):
            likeness = difflib.SequenceMatcher(None, old.name[:40], new.name[:40]).ratio()
            pairs.append((self._is_same_type(old, new), likeness, old.name, new.name))
        renames: dict[str, Mismatch] = {}
        for is_same_type, _, former, name in sorted(pairs, reverse=True):
            if name in renames or any(each.written_as == former for each in renames.values()):
                continue
            problem = f"It is not written, but {shown(former)} "
            problem += "of the same type is: a rename." if is_same_type else "is: maybe a rename."
            renames[name] = Mismatch(
                Cause.RENAMED, problem, (ABSENT,), written_as=former, doubtful=not is_same_type
            )
        return renames

    def _is_same_type(self, old: Shape, new: Shape) -> bool:
        """Whether two types differ only in limits, nulls, enums' members or classes' names."""
        if old.ref is not None and new.ref is not None:
            old_names = {field.name for field in self._written[old.ref].fields}
            return old.ref == new.ref or old_names == {f.name for f in self._read[new.ref].fields}
        kinds = {type(each.values[0]).__name__ if each.values else each.type for each in (old, new)}
        is_same_outside = len(kinds) == 1 and len(old.of) == len(new.of)
        return is_same_outside and all(map(self._is_same_type, old.of, new.of))

    def _dict_as_class(self, writer: Shape, reader: Shape, exact: bool) -> Iterator[Mismatch]:
        assert reader.ref is not None
        cls, (keys, values) = self._read[reader.ref], writer.of
        for field in cls.written_fields:
            is_tag = field.name == cls.tag_field
            if not is_tag and _needs_a_value(field, exact):
                missing = Mismatch(Cause.MISSING, "It is required, but may be left out.", (ABSENT,))
                yield from _inside(writer, field.name, [missing])
            if probe_for(keys).read_key(field.name) is not REFUSED:
                found = self._field_value(values, field, exact or is_tag)
                yield from _inside(writer, field.name, found)
        if cls.closed:
            problem = (
                f"It is written as {writer}, and {reader} refuses fields that it does not know."
            )
            yield replace(self._wrong_container(writer, problem), cause=Cause.UNKNOWN_FIELD)

    def _object_as_dict(self, writer: Shape, reader: Shape, exact: bool) -> Iterator[Mismatch]:
        reader_keys, reader_values = reader.of
        if writer.ref is None:
            writer_keys = writer.of[0]
            keys = key_samples(writer_keys, reader_keys.options)
            shortest, longest = writer.lengths
            found = self._compare(writer.of[1], reader_values, exact)
            yield from _inside(writer, next(iter(keys), ""), found, "[]")
        else:
            fields = self._written[writer.ref].written_fields
            writer_keys, keys = ANY, [field.name for field in fields]
            shortest, longest = sum(not field.omitted for field in fields), len(fields)
            for field in fields:
                yield from _inside(writer, field.name, self._compare(field, reader_values, exact))
        refused = [key for key in keys if probe_for(reader_keys).read_key(key) is REFUSED]
        if refused or has_other_pattern(writer_keys, reader_keys):
            problem = f"The keys are read as {reader_keys}, which may refuse"
            problem += f" {listed(tuple(refused))}." if refused else " them."
            for key in (refused or keys)[:1]:
                yield from _inside(writer, key, [Mismatch(Cause.TYPE, problem)], "")
        least, most = reader.lengths
        if shortest < least or longest > most:
            yield self._wrong_container(writer, f"{both_types(writer, reader)}.")

    def _array(
        self, writer: Shape, reader: Shape, exact: bool, is_chosen: bool
    ) -> Iterator[Mismatch]:
        written = self._layout(writer, self._written, reads=False)
        read = self._layout(reader, self._read, reads=True)
        if written.shortest < read.shortest or written.longest > read.longest:
            length = written.shortest if written.shortest < read.shortest else read.longest + 1
            problem = f"{both_types(writer, reader)}, which cannot have {length:,} items."
            yield self._wrong_container(writer, problem, int(length))
        if reader.type == "set" and writer.type != "set" and written.longest > 1:
            problem = f"{both_types(writer, reader)}, which loses their order and repeats."
            yield replace(self._wrong_container(writer, problem), silent=True)
        count = min(max(len(written.positions), len(read.positions)) + 1, written.longest)
        for index in range(is_chosen, int(count)):
            source, target = written.at(index), read.at(index)
            if source is None or target is None:
                continue
            found = list(self._compare(source, target, exact or reader.ref is not None))
            label = f"[{index}]" if written.positions or read.positions else "[]"
            if isinstance(source, FieldSchema):
                label = f".{source.name}"
                if isinstance(target, FieldSchema):
                    found += _other_position(source, target, written, read)
            yield from _inside(writer, index, found, label)

    def _wrong_container(self, writer: Shape, problem: str, length: int | None = None) -> Mismatch:
        example = PayloadBuilder(self._written).typical(writer)
        if length is not None and length < LONGEST:
            example = (example + example[-1:] * length)[:length]
        return Mismatch(Cause.TYPE, problem, (example,))

    @staticmethod
    def _is_array(shape: Shape, classes: Classes) -> bool:
        if shape.ref is not None:
            return classes[shape.ref].positional
        return shape.type != "dict"

    @staticmethod
    def _layout(shape: Shape, classes: Classes, *, reads: bool) -> _ArrayLayout:
        if shape.type == "tuple":
            return _ArrayLayout(shape.of, None, len(shape.of), len(shape.of))
        if shape.ref is None:
            return _ArrayLayout((), shape.of[0], *shape.lengths)
        cls = classes[shape.ref]
        fields = cls.written_fields
        needed = [field.required or not reads for field in fields]
        shortest = max((index + 1 for index, each in enumerate(needed) if each), default=0)
        longest = math.inf if reads and not cls.closed else len(fields)
        return _ArrayLayout(fields, None, shortest, longest)


def _needs_a_value(field: FieldSchema, exact: bool) -> bool:
    """A required field that allows None reads as None when it is left out."""
    takes_none = any(option.type == "null" for option in field.options)
    return field.required and (exact or not takes_none)


def _other_default(writer: FieldSchema, reader: FieldSchema) -> Iterator[Mismatch]:
    read = None if reader.required else reader.default
    if writer.omitted and writer.default is not UNSET and not _same_json(writer.default, read):
        problem = f"It is left out when it is {shown(writer.default)}, and then read as "
        problem += "something else." if read is UNSET else f"{shown(read)}."
        yield Mismatch(Cause.DEFAULT, problem, (ABSENT,), silent=True)


def _same_json(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_same_json(first[name], second[name]) for name in first.keys() & second.keys())
    return bool(first == second) or str(first) == str(second)


def _other_position(
    source: FieldSchema, target: FieldSchema, written: _ArrayLayout, read: _ArrayLayout
) -> Iterator[Mismatch]:
    """A field of a positional class may change its name, but not its place."""
    if source.name != target.name and (
        any(getattr(each, "name", None) == source.name for each in read.positions)
        or any(getattr(each, "name", None) == target.name for each in written.positions)
    ):
        problem = f"It is written in the position from which {shown(target.name)} is read."
        yield Mismatch(Cause.POSITION, problem, silent=True)


def _inside(
    container: Shape, key: str | int, found: Iterable[Mismatch], label: str | None = None
) -> Iterator[Mismatch]:
    step = Step(container, key, f".{key}" if label is None else label)
    for mismatch in found:
        yield replace(mismatch, steps=(step, *mismatch.steps))
