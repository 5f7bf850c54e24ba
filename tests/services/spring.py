"""Runs a Java program against Spring Kafka's own jars."""

import subprocess

from tests.services.kafka import QUICK_START
from tests.services.kafka_jars import jars, java
from tests.services.service import find_program


def run_with_spring(version, source, *arguments):
    """Compiles and runs one source file with Spring Kafka 3 or 4. Returns its standard output."""
    find_program("javac", "default-jdk-headless")
    options = [*QUICK_START, "-Dfile.encoding=UTF-8", "-cp", jars(f"spring{version}") / "*"]
    result = subprocess.run(
        [java(), *options, source, *arguments], capture_output=True, encoding="utf-8", timeout=240
    )
    assert result.returncode == 0, f"{source} failed:\n{result.stdout}{result.stderr}"
    return result.stdout
