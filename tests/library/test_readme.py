"""The README's quickstart, in what `startproject` writes."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.services import free_port
from tests.spawning import ROOT

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", README, re.DOTALL)
FILES = dict(block.removeprefix("# ").split("\n", 1) for kind, block in BLOCKS if kind == "python")
_, FIRST_TERMINAL, SECOND_TERMINAL = (block for kind, block in BLOCKS if kind == "sh")
(PRINTED,) = re.findall(r"The first prints `(.*?)`", README)

COUNTING_HANDLER = """
import time
from django.contrib.auth.models import Group
from django.db import transaction

@handler("order")
@transaction.atomic
def count(event: OrderPlaced) -> None:
    number = Group.objects.count()
    time.sleep(0.01)
    Group.objects.create(name=f"group {number}")
    print(f"Counted {event.order_id}.")
"""
COUNTING_VIEW = """
from django.contrib.auth.models import Group
from django.db import transaction
from django.http import HttpResponse
from eventbus import publish_many
from orders.handlers import OrderPlaced

@transaction.atomic
def order(request):
    number = Group.objects.count()
    Group.objects.create(name=f"group {number}")
    publish_many(OrderPlaced(order_id=f"o-{number}-{n}", total=n) for n in range(5))
    return HttpResponse()

urlpatterns += [path("order", order)]
"""


class NewProject:
    def __init__(self, folder, spawn):
        self.folder, self._spawn = folder / "site", spawn
        self.folder.mkdir()
        script = "python -m django startproject mysite . && python -m django startapp orders"
        assert self.start(script).wait() == 0
        self.append("mysite/settings.py", 'INSTALLED_APPS += ["orders"]\n')
        for name, text in FILES.items():
            self.append(name, text)

    def start(self, script):
        env = {"DJANGO_SETTINGS_MODULE": None, "PYTHONPATH": ROOT}
        script = f"PATH={Path(sys.executable).parent}:$PATH\n{script}"
        return self._spawn(["bash", "-ec", script], env=env, cwd=self.folder)

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)


def test_it_runs_as_printed_in_two_terminals(tmp_path, spawn):
    project = NewProject(tmp_path, spawn)
    first = project.start(FIRST_TERMINAL)
    first.wait_for_line("greet", 120)
    assert project.start(SECOND_TERMINAL).wait() == 0
    first.wait_for_line(PRINTED)
    assert not re.search("Traceback|WARNING|ERROR", first.output), first.output


@pytest.mark.slow
def test_handlers_and_views_that_read_and_then_write_never_find_the_database_locked(
    tmp_path, spawn
):
    project, port = NewProject(tmp_path, spawn), free_port()
    project.append("orders/handlers.py", COUNTING_HANDLER)
    project.append("mysite/urls.py", COUNTING_VIEW)
    consumer = project.start(FIRST_TERMINAL)
    consumer.wait_for_line("greet", 120)
    web = project.start(f"python manage.py runserver --noreload 127.0.0.1:{port}")
    web.wait_for_line("Quit the server", 120)

    def order(_):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/order") as response:
            return response.status

    with ThreadPoolExecutor(4) as browsers:
        assert list(browsers.map(order, range(80))) == [200] * 80
    consumer.wait_until(lambda: consumer.output.count("Counted") == 400, 120)
    assert not re.search("locked|WARNING|ERROR", consumer.output), consumer.output
