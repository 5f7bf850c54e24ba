"""Which processes another has started."""

from pathlib import Path


def _state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "X", 0
    return state, int(parent)


def is_running(pid):
    return _state_and_parent(pid)[0] not in "XZ"


def children(pid):
    everyone = (int(each.name) for each in Path("/proc").glob("[0-9]*"))
    return [each for each in everyone if _state_and_parent(each)[1] == pid and is_running(each)]


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]
