"""Enums whose members say which others may follow them."""

from enum import Enum
from typing import Self, TypeVar

State = TypeVar("State", bound="Lifecycle")


def followed_by(*states: str) -> str:
    """The value of a state that may change to `states`. A final state names none."""
    return " ".join(states)


class Lifecycle(Enum):
    """Write each state as `NAME = followed_by("NEXT", ...)`, and change state through `to`."""

    successors: list[str]

    def __new__(cls, successors: str) -> Self:
        state = object.__new__(cls)
        # Numbered, since states with the same successors would otherwise be one.
        state._value_ = len(cls.__members__)
        state.successors = successors.split()
        return state

    def to(self, following: State) -> State:
        """Returns `following`. A transition that is not listed is a bug."""
        if following.name != self.name and following.name not in self.successors:
            raise AssertionError(f"{self} cannot become {following.name}.")
        return following
