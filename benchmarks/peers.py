"""Each peer, installed from PyPI into an environment of its own."""

import os
import shutil
import subprocess
import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import django

PEERS = {
    "django-kafka": "django-kafka==5.1.2",
    "faststream": "faststream[confluent]==0.7.8",
    "quix-streams": "quixstreams==3.28.1",
    "arroyo": "sentry-arroyo==2.48.0",
    "pyrallel-consumer": "pyrallel-consumer==1.0.0",
}
QUEUES = {
    "procrastinate": "procrastinate[django]==3.10.0",
    "pgqueuer": "pgqueuer[asyncpg,psycopg]==1.6.0",
    "django-tasks-db": "django-tasks-db==0.13.0",
}
"""Job queues on PostgreSQL, to which the database broker is compared."""

_HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "eventbus" / "peers"


def python_of(peer: str) -> Path:
    # A peer must run on the same build of Python as we do.
    build = f"{zlib.crc32(sys.version.encode()):08x}"
    requirement = (PEERS | QUEUES)[peer]
    folder = _HOME / build / requirement.replace("==", "-")
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing {requirement}.")
        subprocess.run([_base_python(peer), "-m", "venv", "--clear", folder], check=True)
        packages = [requirement, "msgspec"]
        if peer in QUEUES:
            # They are all called from Django, and get the same one and the same driver as we do.
            packages += [f"django=={django.__version__}", f"psycopg[binary]=={version('psycopg')}"]
        if peer == "django-tasks-db" and django.VERSION < (6, 0):
            packages.append("django-tasks")
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        installed.touch()
    return python


def _base_python(peer: str) -> str:
    if peer != "pyrallel-consumer" or sys.version_info >= (3, 12):
        return sys.executable
    python = os.environ.get("PYTHON312") or shutil.which("python3.12")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        sys.exit(f"{peer} needs Python 3.12. Set PYTHON312 to its path, or pass --no-peers.")
    return python
