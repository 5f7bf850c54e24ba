"""A finding, and the safe way to make each kind of change."""

from dataclasses import dataclass

from eventbus.operations.contracts.mismatches import Cause, Mismatch


@dataclass(frozen=True, kw_only=True)
class Finding:
    event: str
    field: str = ""
    """A path, as in `lines[].sku`. Empty if it is about the whole event."""
    who: str
    """A sentence that says who breaks, and how."""
    problem: str
    fix: str
    is_break: bool = True
    """False for what may be a break, but cannot be told from the files."""

    @property
    def subject(self) -> str:
        return f"{self.event}, field {self.field}" if self.field else self.event


# For each cause: what to do when today's code reads, and when it writes.
_FIXES = {
    Cause.MISSING: (
        "Give the field a default, or fill it in upgrade().",
        "Keep writing it until every reader has been deployed with a default for it.",
    ),
    Cause.RENAMED: (
        'Keep the name on the wire, with msgspec.field(name="{written}"), or move the value in '
        "upgrade(). If the two fields are unrelated, keep both for one release.",
        'Keep the name on the wire, with msgspec.field(name="{read}"), or write both fields until '
        "every reader has dropped the old one.",
    ),
    Cause.AMBIGUOUS: (
        "Give the field the exact name that is written, with msgspec.field(name=...).",
        "Give the two fields names that differ in more than case and underscores.",
    ),
    Cause.UNKNOWN_FIELD: (
        "Keep the field, or remove forbid_unknown_fields.",
        "First deploy every reader without forbid_unknown_fields.",
    ),
    Cause.UNKNOWN_VALUE: (
        "Keep accepting the value, or replace it in upgrade().",
        "Deploy the new value to every reader before anything publishes it. An enum whose "
        "_missing_() returns a member reads values that are added later.",
    ),
    Cause.TYPE: (
        "Keep accepting what is written, or convert it in upgrade().",
        "Keep this field as it was and add another with a default, or deploy every reader with "
        "the new type before anything publishes it.",
    ),
    Cause.DEFAULT: (
        "Keep the default, or fill the field in upgrade().",
        "Keep the default, or remove omit_defaults.",
    ),
    Cause.POSITION: ("Keep the fields in their order, and add new ones at the end.",) * 2,
    Cause.UPGRADE: (
        "upgrade() gets every payload of each of the event's names, new ones too. Make it return "
        "today's shape for all of them.",
    )
    * 2,
}


def fix_for(mismatch: Mismatch, *, today_reads: bool) -> str:
    when_reading, when_writing = _FIXES[mismatch.cause]
    read = mismatch.steps[-1].key if mismatch.steps else ""
    fix = when_reading if today_reads else when_writing
    return fix.format(written=mismatch.written_as, read=read)
