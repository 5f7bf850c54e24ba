"""Each peer, installed from PyPI into an environment of its own."""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

PEERS = {
    "django-kafka": "django-kafka==5.1.2",
    "faststream": "faststream[confluent]==0.7.8",
    "quix-streams": "quixstreams==3.28.1",
    "arroyo": "sentry-arroyo==2.48.0",
    "pyrallel-consumer": "pyrallel-consumer==1.0.0",
}
_HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "eventbus" / "peers"


def python_of(peer: str) -> Path:
    # A peer must run on the same build of Python as we do.
    build = f"{zlib.crc32(sys.version.encode()):08x}"
    folder = _HOME / build / PEERS[peer].replace("==", "-")
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing {PEERS[peer]}.")
        subprocess.run([_base_python(peer), "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", PEERS[peer], "msgspec"], check=True)
        installed.touch()
    return python


def _base_python(peer: str) -> str:
    if peer != "pyrallel-consumer" or sys.version_info >= (3, 12):
        return sys.executable
    python = os.environ.get("PYTHON312") or shutil.which("python3.12")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        sys.exit(f"{peer} needs Python 3.12. Set PYTHON312 to its path, or pass --no-peers.")
    return python
