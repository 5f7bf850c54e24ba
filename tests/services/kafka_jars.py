"""Jars that Maven fetches once, and a Java that can run them."""

import fcntl
import functools
import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from tests.services.service import Unavailable, cache_folder, find_program

POM = Path(__file__).with_name("pom.xml")
OTHER_POMS = Path(__file__).with_name("poms")
PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1"


@functools.cache
def java():
    program = find_program("java", "default-jre-headless")
    banner = subprocess.run([program, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < 17:
        raise Unavailable(f"Kafka 4 needs Java 17 or later, which {program} is not")
    return program


def jars(name="kafka"):
    """The folder of the broker's jars, or of those that `poms/<name>.xml` lists."""
    pom = POM if name == "kafka" else OTHER_POMS / f"{name}.xml"
    goal = ["-DincludeScope=runtime", "--file", pom, f"{PLUGIN}:copy-dependencies"]
    return _fetched(name, pom.read_bytes(), goal)


def unpacked(name, artifact):
    """The folder of an archive's files. `artifact` is group:name:version:type:classifier."""
    goal = [f"-Dartifact={artifact}", "-DmarkersDirectory=markers", f"{PLUGIN}:unpack"]
    return _fetched(name, artifact.encode(), goal)


def _fetched(name, recipe, goal):
    """The folder is named after its recipe, and exists only when it is complete."""
    cache = cache_folder()
    folder = cache / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _download(name, folder, goal)
    return folder


def _download(name, folder, goal):
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    options = ["--batch-mode", "--quiet", f"-DoutputDirectory={partial}"]
    command = [find_program("mvn", "maven"), *options, *goal]
    result = subprocess.run(command, capture_output=True, text=True, cwd=partial)
    if result.returncode:
        reason = (result.stdout + result.stderr).strip().partition("\n")[0]
        raise Unavailable(f"Maven could not fetch {name}: {reason}")
    partial.rename(folder)
