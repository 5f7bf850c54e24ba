"""Programs that Debian lacks, fetched once from conda-forge."""

import fcntl
import re
import shutil
import subprocess

from tests.services.service import Unavailable, cache_folder


def conda_program(package, name):
    """The path of the program `name` of `package`, which may have a version: "python=3.14"."""
    folder = cache_folder() / re.sub(r"\W", "-", package)
    program = folder / "bin" / name
    with (cache_folder() / "conda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            _install(package, folder)
    return program


def _install(package, folder):
    installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if installer is None:
        raise Unavailable(f"{package} comes from conda-forge, which needs micromamba or conda")
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = [installer, "create", "--yes", "--quiet", "--prefix", folder, *channel, package]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        shutil.rmtree(folder, ignore_errors=True)
        raise Unavailable(f"conda-forge's {package} could not be installed: {result.stderr}")
