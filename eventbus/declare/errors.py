"""The error for a wrong declaration or setting, and hints for misspelt names."""

import difflib
from collections.abc import Iterable

from django.core.exceptions import ImproperlyConfigured


class ConfigurationError(ImproperlyConfigured):
    """Names what is wrong and how to fix it. `code` is its id as a system check."""

    def __init__(self, code: str, problem: str, fix: str) -> None:
        super().__init__(code, problem, fix)
        self.code = code
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


def nearest(wrong: str, known: Iterable[str]) -> str | None:
    names = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(wrong.lower(), names, n=1)
    return names[matches[0]] if matches else None


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, or all of them."""
    names = sorted(known)
    if meant := nearest(wrong, names):
        return f'Did you mean "{meant}"?'
    return f"Choose from: {', '.join(names)}." if names else "There are none."
