"""Makes outside text safe to store and to show."""


def printable(text: str, limit: int) -> str:
    """At most `limit` characters, with no NUL or lone surrogate, which databases refuse."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if len(text) > limit:
        kept = (limit - 7) // 2
        text = f"{text[:kept]} [...] {text[-kept:]}"
    return text
