"""JSON values that a shape allows: the awkward ones, and whole payloads around them."""

import base64
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eventbus.operations.contracts.probes import REFUSED, probe_for
from eventbus.operations.contracts.schema import Classes, Shape

ABSENT: Any = object()
"""In place of a value: the field is left out."""

_TYPICAL: Any = object()

LONGEST = 10_000
"""No sample has more characters or items."""

# The first of each is the most likely to suit an `upgrade` hook. The largest integer is the
# largest that a float holds exactly.
_VALUES: dict[str, tuple[Any, ...]] = {
    "any": ("1",),
    "null": (None,),
    "bool": (True, False),
    "int": (1, 0, -1, 2, 2**53, -(2**53)),
    "float": (1.5, 0.0, -1.5, 1 / 3, 1e300, -1e300),
    "decimal": ("19.99", "0", "-1", "0.12345678901234567891", "1E+30", "-1E+30"),
    "str": ("1", "some text", ""),
    "bytes": ("AQID", ""),
    "uuid": ("0b9c1f6e-3f0a-4c56-9d1e-7a2b8c4d5e6f",),
    "datetime": ("2030-01-02T03:04:05Z", "2030-01-02T03:04:05", "2030-01-02T03:04:05.678901+01:00"),
    "date": ("2030-01-02",),
    "time": ("03:04:05", "03:04:05Z", "03:04:05.678901+01:00"),
    "timedelta": ("PT90S", "P0D", "-P1000DT0.000001S"),
}
_MOST_VALUES_IN_A_PAYLOAD = 20_000
_DEEPEST_OPTIONAL_VALUE = 8


def scalar_samples(shape: Shape, against: Sequence[Shape] = ()) -> list[Any]:
    """Values of one scalar type, with those on both sides of each limit in `against`."""
    if shape.type == "enum":
        return list(shape.values)
    if shape.type == "flags":
        return [*shape.values, 0, functools.reduce(operator.or_, shape.values)]
    candidates = list(_VALUES[shape.type])
    for limited in (shape, *against):
        candidates += _near_limits(shape, limited)
    allows = probe_for(shape).read_exactly
    return [value for value in dict.fromkeys(candidates) if allows(value) is not REFUSED]


def is_made_up(value: Any) -> bool:
    """Whether this is one of the values that stand for any text or any number."""
    return any(value in values for values in _VALUES.values())


def _near_limits(shape: Shape, limited: Shape) -> Iterator[Any]:
    if shape.type in ("str", "bytes"):
        for limit in (limited.min_length, limited.max_length):
            if limit is not None and limit < LONGEST:
                for length in range(max(0, limit - 1), limit + 2):
                    text = "x" * length
                    yield text if shape.type == "str" else base64.b64encode(text.encode()).decode()
    elif shape.type in ("int", "float"):
        limits = [limited.gt, limited.ge, limited.lt, limited.le, *limited.values]
        limits += [0, 2**52, -(2**52)] if shape.multiple_of else [0]
        for number in limits:
            if isinstance(number, int | float) and abs(number) < 1e300:
                yield from _numbers_near(number, shape)


def _numbers_near(number: float, shape: Shape) -> Iterator[float]:
    step = shape.multiple_of or 1
    if math.isfinite(number / step):
        nearest = int(number // step)
        for count in range(nearest - 2, nearest + 3):
            yield count * step if shape.type == "int" else float(count * step)
    if shape.type == "float":
        yield from (float(number), number - 0.5, number + 0.5)
        yield from (math.nextafter(number, -math.inf), math.nextafter(number, math.inf))


@dataclass(frozen=True)
class Step:
    """One step into a writer's data."""

    container: Shape
    key: str | int
    """A field's name, a dictionary's key, or a position."""
    label: str
    """As a path shows it: `.total`, `[]` or `[0]`."""


class PayloadBuilder:
    """Makes one whole payload. A sparse one has null, or nothing, wherever that is allowed."""

    def __init__(self, classes: Classes, *, sparse: bool = False) -> None:
        self._classes = classes
        self._sparse = sparse
        self._values_left = _MOST_VALUES_IN_A_PAYLOAD

    def around(self, steps: Sequence[Step], value: Any = _TYPICAL) -> Any:
        """A payload that has `value` at the end of `steps`."""
        for step in reversed(steps):
            container = self.typical(step.container)
            if value is _TYPICAL:
                pass
            elif isinstance(container, list):
                assert isinstance(step.key, int)
                container[step.key : step.key + 1] = [] if value is ABSENT else [value]
            elif value is ABSENT:
                container.pop(step.key, None)
            else:
                container[step.key] = value
            value = container
        return value

    def typical(self, shape: Shape, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise RecursionError("The payload has no end.")
        least = self._sparse or depth > _DEEPEST_OPTIONAL_VALUE or self._is_large
        if depth and least and shape.nullable:
            return None
        # A scalar member ends a recursive union.
        shape = min(shape.options, key=lambda option: least and not option.is_scalar)
        if shape.is_scalar:
            return next(iter(scalar_samples(shape)), None)
        if shape.ref is not None:
            cls = self._classes[shape.ref]
            fields = [f for f in cls.written_fields if cls.positional or not (least and f.omitted)]
            data = {field.name: self.typical(field, depth + 1) for field in fields}
            return list(data.values()) if cls.positional else data
        if shape.type == "tuple":
            return [self.typical(item, depth + 1) for item in shape.of]
        count = shape.min_length or (0 if least or shape.max_length == 0 else 1)
        if shape.type == "dict":
            keys = key_samples(shape.of[0])[:count]
            return {key: self.typical(shape.of[1], depth + 1) for key in keys}
        return [self.typical(shape.of[0], depth + 1) for _ in range(count)]

    @property
    def _is_large(self) -> bool:
        return self._values_left < 0.9 * _MOST_VALUES_IN_A_PAYLOAD


def key_samples(shape: Shape, against: Sequence[Shape] = ()) -> list[str]:
    """Keys of a dictionary, which JSON writes as text whatever their type."""
    keys = []
    for option in shape.options:
        if option.type == "any":
            option = Shape(type="str")
        if option.is_scalar:
            keys += [str(value) for value in scalar_samples(option, against)]
    return keys
