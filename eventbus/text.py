"""Makes untrusted text safe to store and show, and formats figures for people."""

from itertools import pairwise

from django.utils.functional import Promise


def printable(text: str, limit: int) -> str:
    """At most `limit` characters, with no NUL or lone surrogate, which databases refuse."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if len(text) > limit:
        kept = (limit - 7) // 2
        text = f"{text[:kept]} [...] {text[-kept:]}"
    return text


_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def duration(seconds: float) -> str:
    """As in "45 s", "3 min 20 s" or "12 h". The smaller unit is dropped from ten upwards."""
    whole = max(0, round(seconds))
    for (size, unit), (part, smaller) in pairwise(_UNITS):
        if whole >= size:
            count, rest = whole // size, whole % size // part
            return f"{count:,} {unit}" + (f" {rest} {smaller}" if rest and count < 10 else "")
    return f"{whole} s"


def latency(seconds: float) -> str:
    """As in "0.25 ms", "12 ms" or "1.5 s": for how long a call takes."""
    if seconds >= 60:
        return duration(seconds)
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms" if seconds >= 0.001 else f"{seconds * 1000:.2f} ms"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def per_second(rate: float) -> str:
    if 0 < rate < 0.1:
        return "<0.1/s"
    return f"{rate:,.0f}/s" if rate >= 10 or not rate else f"{rate:.1f}/s"


def one_line(thing: object) -> str:
    """Shortens text and escapes its control characters, so that it cannot forge a log line."""
    return repr(printable(str(thing), 500))[1:-1].replace("\\'", "'")


def first_line(error: BaseException) -> str:
    """An error's message without the SQL or schema that its later lines may quote."""
    return str(error).strip().partition("\n")[0]


def plain_text(value: object) -> str:
    """Exactly a `str`. `str()` alone returns a SafeString as it is, and msgspec refuses those."""
    # Not `isinstance`, which a SimpleLazyObject of text passes.
    return str.__str__(value if issubclass(type(value), str) else str(value))


def django_text(value: object) -> str:
    """msgspec's `enc_hook` for lazy and safe text. Lazy text takes the active language."""
    if isinstance(value, str | Promise):
        return plain_text(value)
    raise TypeError(f"JSON has no form for a {type(value).__name__}")
