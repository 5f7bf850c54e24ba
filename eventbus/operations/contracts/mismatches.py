"""One way in which a reader gets a writer's data wrong."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from eventbus.operations.contracts.samples import Step
from eventbus.operations.contracts.schema import Shape


class Cause(Enum):
    MISSING = auto()
    RENAMED = auto()
    AMBIGUOUS = auto()
    UNKNOWN_FIELD = auto()
    UNKNOWN_VALUE = auto()
    """A member of an enum, or a tag of a union."""
    TYPE = auto()
    DEFAULT = auto()
    POSITION = auto()
    UPGRADE = auto()


@dataclass(frozen=True)
class Mismatch:
    cause: Cause
    problem: str
    examples: tuple[Any, ...] = ()
    """Values that show it, at the end of `steps`. With none, any value does."""
    silent: bool = False
    """The event is read without an error, but with a wrong value."""
    steps: tuple[Step, ...] = ()
    written_as: str | None = None
    """For a renamed field, the writer's name for it."""
    doubtful: bool = False
    """It is a guess, or was seen with made-up values that real events may never have."""

    @property
    def path(self) -> str:
        return "".join(step.label for step in self.steps).removeprefix(".")


def both_types(writer: Shape, reader: Shape) -> str:
    return f"It is written as {writer}, and read as {reader}"
