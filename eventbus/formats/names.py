"""Finds a class's fields in data that spells them another way: `image_url` in `imageURL`."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.inspect import Field

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


class AmbiguousName(ValueError):
    """The data spells a field in several ways, and none of them is the usual one."""


def given_names(fields: Sequence[Field], given: Collection[str]) -> dict[str, str]:
    """The name that each field has among `given`, by its encoded name. Absent ones are left out."""
    declared = [field.encode_name for field in fields]
    found = {name: name for name in declared if name in given}
    if len(found) in (len(declared), len(given)):
        return found
    spare: dict[str, list[str]] = {}
    for name in given:
        if name not in found and isinstance(name, str):
            spare.setdefault(_folded(name), []).append(name)
    folds = [_folded(name) for name in declared]
    for name, fold in zip(declared, folds, strict=True):
        if name in found or not (others := spare.get(fold)):
            continue
        if usual := [each for each in _usual_spellings(name) if each in others]:
            found[name] = usual[0]
        elif len(others) > 1:
            raise AmbiguousName(f"Both `{others[0]}` and `{others[1]}` may be the field `{name}`")
        elif folds.count(fold) == 1:
            found[name] = others[0]
    return found


def respelling_test(names: Iterable[str]) -> Callable[[bytes], bool]:
    """A quick test of whether JSON may hold one of `names` in another spelling."""
    exact = [f'"{name}"'.encode() for name in sorted(names)]
    pairs = [(name, _bare(name)) for name in exact]
    keys = [name + b":" for name in exact]

    def has_other_spelling(data: bytes) -> bool:
        # One flat object that has every name: the usual case, and the cheapest to see.
        if data.rfind(b"{") <= 0:
            for key in keys:
                # From the end, since optional fields come last.
                if data.rfind(key) < 0:
                    break
            else:
                return False
        count_folded = _bare(data).count
        for name, folded in pairs:
            if (count := count_folded(folded)) and count > data.count(name):
                return True
        return False

    return has_other_spelling


def _folded(name: str) -> str:
    # Leading underscores count: MongoDB's "_id" and Debezium's "__op" are fields of their own.
    words = name.lstrip("_")
    prefix = name.removesuffix(words)
    return prefix + _bare(words.encode()).decode()


def _bare(text: bytes) -> bytes:
    return text.lower().replace(b"_", b"").replace(b"-", b"")


def _usual_spellings(name: str) -> tuple[str, str]:
    first, *rest = name.split("_")
    camel = first + "".join(word[:1].upper() + word[1:] for word in rest) if first else name
    return camel, _WORD_START.sub("_", name).lower()
