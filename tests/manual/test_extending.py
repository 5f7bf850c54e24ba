"""The examples of middleware, of a format and of a signal, typed into a new project."""

import shutil

from tests.manual.test_examples import CHECKS, Project, blocks

PAGES = ["extend/middleware.md", "extend/formats.md", "reference/signals.md"]


def test_the_examples_do_what_their_pages_say(tmp_path, spawn):
    project = Project(tmp_path / "site", spawn)
    for page in PAGES:
        project.type_in(page)
    (project.folder / "pytest.ini").write_text(*blocks("guides/testing.md", "ini"))
    shutil.copy(CHECKS / "extending.py", project.folder / "test_extending.py")

    only_these = "--disable-plugin-autoload -p django -p eventbus"
    output = project.run(f"python -m pytest {only_these} --no-migrations")

    assert "4 passed" in output
