"""Compares a type that is neither an object nor an array, by reading its awkward values."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from eventbus.operations.contracts.mismatches import Cause, Mismatch, both_types
from eventbus.operations.contracts.probes import REFUSED, probe_for
from eventbus.operations.contracts.samples import scalar_samples
from eventbus.operations.contracts.schema import Shape, listed, shown


def compare_scalar(writer: Shape, reader: Shape, exact: bool) -> Iterator[Mismatch]:
    probe = probe_for(reader)
    read = probe.read_exactly if exact else probe.read
    results = [(value, read(value)) for value in scalar_samples(writer, reader.options)]
    if not any(option.is_scalar for option in reader.options):
        results = [(value, REFUSED) for value, _ in results]
    if refused := tuple(value for value, result in results if result is REFUSED):
        if writer.type == "null":
            yield Mismatch(Cause.TYPE, f"It may be null, and is read as {reader}.", refused)
        elif writer.values and any(option.values for option in reader.options):
            problem = f"{listed(refused)} may be written, and it is read as {reader}."
            yield Mismatch(Cause.UNKNOWN_VALUE, problem, refused)
        else:
            problem = f"{both_types(writer, reader)}, which refuses {shown(refused[0])}."
            yield Mismatch(Cause.TYPE, problem, refused)
    elif changed := tuple(value for value, result in results if _differs(writer, value, result)):
        problem = f"{both_types(writer, reader)}, which changes {shown(changed[0])}."
        yield Mismatch(Cause.TYPE, problem, changed, silent=True)
    elif any(isinstance(result, str) for _, result in results) and has_other_pattern(
        writer, reader
    ):
        problem = f"{both_types(writer, reader)}, whose pattern may refuse it."
        yield Mismatch(Cause.TYPE, problem, tuple(value for value, _ in results))
    else:
        # Samples show only the limits on length that are short enough to have them.
        shortest, longest = writer.lengths
        for option in reader.options:
            least, most = option.lengths
            if option.type == writer.type and (shortest < least or longest > most):
                yield Mismatch(Cause.TYPE, f"{both_types(writer, reader)}.")


def _differs(writer: Shape, value: Any, result: Any) -> bool:
    if isinstance(result, float):
        return Decimal(repr(result)) != Decimal(str(value))
    return isinstance(result, bytes) != (writer.type == "bytes")


def has_other_pattern(writer: Shape, reader: Shape) -> bool:
    return any(option.pattern not in (None, writer.pattern) for option in reader.options)
