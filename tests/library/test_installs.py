"""A built wheel and a git URL, each in a new environment and a new project, away from here."""

import json
import re
import shutil
import subprocess
import sys
import uuid
import zipfile

import pytest
from uv import find_uv_bin

from tests.spawning import ROOT

QUICKSTART = re.findall(
    r"```(\w+)\n(.*?)```", (ROOT / "docs/start/quickstart.md").read_text(), re.DOTALL
)
FILES = dict(
    block.removeprefix("# ").split("\n", 1) for kind, block in QUICKSTART if kind == "python"
)
FROM_PATH, FROM_GIT, START, CONSUME, PUBLISH, TEST = (b for kind, b in QUICKSTART if kind == "sh")
(PRINTED,) = (block.strip() for kind, block in QUICKSTART if kind == "text")

CELERY_APP = """
from celery import Celery
app = Celery("mysite", broker={redis!r})
app.conf.task_default_queue = {name!r}
app.conf.broker_transport_options = {{"global_keyprefix": {name!r}}}
"""
CELERY_HANDLER = """
from celery import shared_task

@handler("order", dedupe=True)
@shared_task
def render(event: OrderPlaced) -> None:
    print(f"Rendered {event.order_id} on a worker.")
"""
PROBE = """
import importlib.util, re, sys, eventbus
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.core.management import call_command
from django.test import Client
from django.urls import reverse

assert eventbus.__file__.startswith(sys.prefix), eventbus.__file__
assert not any(map(importlib.util.find_spec, ["project", "tests", "benchmarks"]))
call_command("makemigrations", "eventbus", check=True, dry_run=True)
client = Client(headers={"host": "localhost"})
client.force_login(User.objects.create_superuser("operator"))
models = [m for m in apps.get_app_config("eventbus").get_models() if admin.site.is_registered(m)]
urls = [reverse(f"admin:eventbus_{m._meta.model_name}_changelist") for m in models]
pages = [client.get(url, follow=True) for url in urls]
assert {page.status_code for page in pages} == {200}
html = "".join(page.content.decode() for page in pages)
assert "orders" in html and "/static/eventbus/" in html
missing = [path for path in re.findall(r'"/static/([^"?]+)', html) if not finders.find(path)]
assert not missing, missing
"""


def check(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("source") / "eventbus"
    hidden = shutil.ignore_patterns(".?*", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=hidden)
    shutil.copy(ROOT / ".gitignore", folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        check("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The source distribution, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    check(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, clone)
    return folder


class NewProject:
    def __init__(self, folder, spawn):
        self.folder, self._spawn = folder / "site", spawn
        self.folder.mkdir()
        self._venv = folder / "venv"
        check(find_uv_bin(), "venv", "--python", sys.executable, self._venv)

    def start(self, script):
        """uv stands in for pip, because its cache makes a second environment nearly free."""
        prologue = f'. {self._venv}/bin/activate; pip() {{ "{find_uv_bin()}" pip "$@"; }}\n'
        clean = dict.fromkeys(["DJANGO_SETTINGS_MODULE", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"])
        clean["C_FORCE_ROOT"] = "1"
        return self._spawn(["bash", "-ec", prologue + script], env=clean, cwd=self.folder)

    def run(self, script):
        process = self.start(script)
        assert process.wait(240) == 0, process.describe()
        return process.output

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)


@pytest.fixture
def project(tmp_path, spawn):
    return NewProject(tmp_path, spawn)


def begin(project, install):
    project.run(install + START)
    (project.folder / "orders/tests.py").unlink()
    for name, text in FILES.items():
        project.append(name, text)


def test_the_quickstart_takes_at_most_15_lines():
    code = [text for name, text in FILES.items() if not name.endswith("tests.py")]
    lines = "".join(code).splitlines() + PUBLISH.splitlines()[1:-1]
    assert len([line for line in lines if line.strip()]) <= 15


def test_the_wheel_holds_all_of_the_package_and_nothing_else(clone, dist):
    (wheel,) = dist.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    files = (path for path in (clone / "eventbus").rglob("*") if path.is_file())

    assert {n for n in names if ".dist-info/" not in n} == {
        str(path.relative_to(clone)) for path in files
    }
    assert "eventbus/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.timeout(600)
def test_the_quickstart_runs_as_printed_from_a_git_url(project, clone):
    begin(project, FROM_GIT.replace("/path/to/eventbus", str(clone)))

    consumer = project.start(CONSUME)
    consumer.wait_for_line("greet", 120)
    project.run(PUBLISH)
    consumer.wait_for_line(PRINTED, 120)
    assert "Traceback" not in consumer.output

    assert "Ran 1 test" in project.run(TEST)
    project.append("probe.py", PROBE)
    project.run("python manage.py shell -c 'import probe'")


@pytest.mark.timeout(600)
def test_the_wheel_runs_the_main_job_on_kafka_and_celery(project, dist, kafka, redis_server):
    (wheel,), name = dist.glob("*.whl"), f"t{uuid.uuid4().hex[:10]}"
    begin(project, FROM_PATH.replace("/path/to/eventbus", str(wheel)))
    real = {"URL": kafka.url, "NAMESPACE": name, "TOPICS": {"order": {"PARTITIONS": 2}}}
    project.append("mysite/settings.py", f'EVENTBUS["default"] |= {real!r}\n')
    project.append("mysite/__init__.py", CELERY_APP.format(redis=redis_server.url, name=name))
    project.append("orders/handlers.py", CELERY_HANDLER)

    project.run(f"python manage.py migrate\npython manage.py eventbus topics apply\n{PUBLISH}")
    worker = project.start(
        "DJANGO_SETTINGS_MODULE=mysite.settings celery -A mysite worker -c 1 "
        "--without-gossip --without-mingle --without-heartbeat"
    )
    assert PRINTED in project.run("python manage.py consume --until-idle")
    worker.wait_for_line("Rendered o-1 on a worker.")

    rows = json.loads(project.run("python manage.py eventbus lag --json"))
    assert sorted((row["end"], row["lag"]) for row in rows) == [(0, 0), (1, 0)]
    project.append("probe.py", PROBE)
    project.run("python manage.py shell -c 'import probe'")
