"""`consume --reload`: restarts the children when the project's code changes."""

import contextlib
import logging
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from django.apps import apps

from eventbus.processes.child_supervisor import ChildSupervisor

logger = logging.getLogger("eventbus")

_POLL_INTERVAL = 0.3
_IGNORED_FOLDERS = {"__pycache__", "node_modules"}


class Reloader:
    """A service that watches folders, not imported modules: broken code imports nothing."""

    name = "The watch on the code"

    def __init__(self, children: Sequence[ChildSupervisor]) -> None:
        self._children = children
        self._roots = _roots()
        self._loaded = self._modification_times()
        self._stopping = threading.Event()

    def run(self) -> None:
        logger.info("Watching the Python files in %s.", ", ".join(map(str, self._roots)))
        before = self._loaded
        while not self._stopping.wait(_POLL_INTERVAL):
            now = self._modification_times()
            # An editor or git may write several files: wait until they stop changing.
            if now == before and now != self._loaded:
                path, _ = min(now.items() ^ self._loaded.items())
                logger.info("%s has changed. Reloading.", path)
                self._loaded = now
                for child in self._children:
                    child.reload()
            before = now

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        return True

    def _modification_times(self) -> dict[str, int]:
        found = {}
        for root in self._roots:
            for path in _sources(root):
                with contextlib.suppress(OSError):
                    found[path] = os.stat(path).st_mtime_ns
        return found


def _roots() -> list[Path]:
    """The folders on the import path and those of the apps, except installed packages."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    named = sys.path + [app.path for app in apps.get_app_configs()]
    folders = {
        folder
        for folder in (Path(each).resolve() for each in named)
        if folder.is_dir()
        and not folder.is_relative_to(standard)
        and not {"site-packages", "dist-packages"} & set(folder.parts)
    }
    return sorted(each for each in folders if not _is_reached_from(folders, each))


def _is_reached_from(folders: set[Path], folder: Path) -> bool:
    """Whether `_sources` gets to `folder` by walking one of the others."""
    return _may_hold_code(folder.name) and (
        folder.parent in folders or _is_reached_from(folders, folder.parent)
    )


def _may_hold_code(folder_name: str) -> bool:
    return folder_name.isidentifier() and folder_name not in _IGNORED_FOLDERS


def _sources(root: Path) -> Iterator[str]:
    for folder, inner, files in os.walk(root):
        if "pyvenv.cfg" in files and Path(folder) != root:
            inner.clear()
            continue
        inner[:] = filter(_may_hold_code, inner)
        yield from (os.path.join(folder, name) for name in files if name.endswith(".py"))
