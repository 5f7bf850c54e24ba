"""The released version of eventbus, for tests of upgrades and rolling deploys."""

import subprocess

from tests.spawning import ROOT

RELEASE = "b3e3653"


def install_release(folder):
    """Unpacks the released package into `folder`, to be put first on PYTHONPATH."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE, "eventbus"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This needs the project's git history: {archive.stderr}"
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder
