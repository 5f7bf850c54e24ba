"""Apache Kafka's jars, fetched once by Maven, and a Java that can run them."""

import fcntl
import functools
import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from tests.services.service import Unavailable, cache_folder, find_program

POM = Path(__file__).with_name("pom.xml")
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"


@functools.cache
def java():
    program = find_program("java", "default-jre-headless")
    banner = subprocess.run([program, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < 17:
        raise Unavailable(f"Kafka 4 needs Java 17 or later, which {program} is not")
    return program


def jars():
    """The folder of jars. It is named after the pom, and exists only when it is complete."""
    cache = cache_folder()
    folder = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _download(folder)
    return folder


def _download(folder):
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    options = ["--batch-mode", "--quiet", "-DincludeScope=runtime", f"-DoutputDirectory={partial}"]
    command = [find_program("mvn", "maven"), *options, "--file", POM, COPY_JARS]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder.parent)
    if result.returncode:
        reason = (result.stdout + result.stderr).strip().partition("\n")[0]
        raise Unavailable(f"Maven could not fetch Kafka: {reason}")
    partial.rename(folder)
