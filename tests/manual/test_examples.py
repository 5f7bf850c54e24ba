"""The recipes and the sagas guide, each typed into a new project on top of the quickstart.

A block of Python that begins with a comment naming a file is added to that file. The tests of a
recipe are in `checks/`, and run in that project's own process.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest
from django.core.management import call_command

from tests.spawning import ROOT

CHECKS = Path(__file__).parent / "checks"
RECIPES = sorted(page.stem for page in (ROOT / "docs/recipes").glob("*.md"))
# The apps that a page leaves it to the reader to install.
UNLISTED_APPS = {"replica": ["customers", "shipping"], "erasure": ["customers"]}

PLACE_TWO_ORDERS = """
from eventbus import publish_many
from orders.events import OrderPlaced
publish_many([OrderPlaced(order_id="o-1", total=40), OrderPlaced(order_id="o-2", total=2)])
"""
PRINT_TOTAL = """
from reports.models import DailySales
print("The total is", sum(row.total for row in DailySales.objects.all()), "now.")
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


class Project:
    def __init__(self, folder, spawn):
        self.folder, self._spawn = folder, spawn
        folder.mkdir()
        call_command("startproject", "mysite", str(folder))
        self.type_in("start/quickstart.md")

    def type_in(self, page):
        for block in blocks(page, "python"):
            if named := re.match(r"# (\w+/\w+\.py)\n", block):
                self.append(named[1], block)

    def append(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        (path.parent / "__init__.py").touch()
        with path.open("a") as file:
            file.write(text)

    def run(self, script):
        env = {"DJANGO_SETTINGS_MODULE": None, "PYTHONPATH": ROOT, "no_proxy": "127.0.0.1"}
        script = f"PATH={Path(sys.executable).parent}:$PATH\n{script}"
        process = self._spawn(["bash", "-ec", script], env=env, cwd=self.folder)
        assert process.wait(120) == 0, process.describe(120)
        return process.output


@pytest.fixture
def project(tmp_path, spawn):
    return Project(tmp_path / "site", spawn)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_does_what_its_page_says(project, recipe):
    project.type_in(f"recipes/{recipe}.md")
    project.append("mysite/settings.py", f"INSTALLED_APPS += {UNLISTED_APPS.get(recipe, [])}\n")
    (project.folder / "pytest.ini").write_text(*blocks("guides/testing.md", "ini"))
    shutil.copy(CHECKS / f"{recipe.replace('-', '_')}.py", project.folder / "test_recipe.py")
    shutil.copy(CHECKS / "system.py", project.folder / "test_system.py")

    only_these = "--disable-plugin-autoload -p django -p eventbus"
    options = f"{only_these} --no-migrations --eventbus-twice"
    output = project.run(f"python -m pytest {options} test_recipe.py test_system.py")

    assert re.search(r"test_recipe\.py \.+ ", output), output


def test_the_sagas_guide_passes_its_own_tests_and_the_quickstarts(project):
    project.type_in("guides/sagas.md")

    output = project.run("python manage.py makemigrations checkout\npython manage.py test")

    assert "Ran 3 tests" in output


@pytest.mark.slow
def test_the_projection_is_rebuilt_by_the_commands_of_its_page(project):
    project.type_in("recipes/projection.md")
    project.append("orders/place.py", PLACE_TWO_ORDERS)
    project.append("reports/total.py", PRINT_TOTAL)
    print_total = "python manage.py shell -c 'import reports.total'"
    first = project.run(
        "python manage.py makemigrations reports\n"
        "python manage.py migrate\n"
        "python manage.py eventbus topics apply\n"
        "python manage.py shell -c 'import orders.place'\n"
        f"python manage.py consume reports --until-idle\n{print_total}"
    )
    assert "The total is 42 now." in first

    handlers = project.folder / "reports/handlers.py"
    handlers.write_text(handlers.read_text().replace("event.total", "event.total * 100"))
    (rebuild,) = blocks("recipes/projection.md", "sh")

    assert "The total is 4200 now." in project.run(rebuild + print_total)
