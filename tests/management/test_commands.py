"""What every command owes to people and to scripts."""

import pytest
from django.core.management import execute_from_command_line, load_command_class
from django.db import connection

pytestmark = pytest.mark.usefixtures("only_own_declarations")


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                yield from parsers(child)


@pytest.fixture
def manage(capsys, monkeypatch):
    """Runs a command line in this process. Returns the exit status, stdout and stderr."""
    monkeypatch.setattr("django.db.connections.close_all", lambda: None)

    def run(line):
        try:
            execute_from_command_line(["manage.py", *line.split()])
        except SystemExit as ending:
            return ending.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["consume", "eventbus"])
def test_every_command_and_every_option_has_help(name):
    root = load_command_class("eventbus", name).create_parser("manage.py", name)
    silent = [parser.prog for parser in parsers(root) if not parser.description]
    silent += [
        f"{parser.prog} {action.dest}"
        for parser in parsers(root)
        for action in parser._actions
        if not (action.help or action.choices)
    ]
    assert silent == []
    assert all(parser.format_help().startswith("usage: manage.py") for parser in parsers(root))


@pytest.mark.parametrize(
    "line",
    ["", "lagg", "lag --jsno", "dead-letters", "dead-letters replay seven", "prune --days x"],
)
def test_a_wrong_command_line_exits_2_with_the_usage(manage, line):
    status, output, errors = manage(f"eventbus {line}")
    assert (status, output) == (2, "")
    assert errors.startswith("usage: manage.py eventbus")


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("asyncapi --connection defualt", 'Did you mean "default"?'),
        ("broker", "needs no embedded broker"),
        ("dead-letters replay 999999", "999999"),
        ("handlers nobody", '"nobody"'),
        ("lag --json nobody", '"nobody"'),
        ("pause nobody", '"nobody"'),
        ("resume nobody", '"nobody"'),
        ("seek nobody --earliest --yes", '"nobody"'),
        ("prune --days -1", "Give a number from 0"),
        ("scheduler nowhere", '"nowhere"'),
        ("tail order --connection nowhere", '"nowhere"'),
        ("topics plan --connection nowhere", '"nowhere"'),
    ],
)
def test_what_cannot_be_done_exits_1_with_one_line_on_stderr(manage, line, words):
    status, output, errors = manage(f"eventbus {line}")
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    assert words in errors


def test_a_failed_check_stops_a_command(manage, configure):
    configure(NAMSPACE="staging")
    status, output, errors = manage("eventbus handlers")
    assert (status, output, "eventbus.E002" in errors) == (1, "", True)


@pytest.mark.django_db
def test_a_missing_table_says_to_migrate(manage):
    connection.cursor().execute("DROP TABLE eventbus_inboxentry")
    status, _, errors = manage("eventbus prune")
    assert (status, errors.count("\n")) == (1, 1)
    assert errors.endswith("Run `manage.py migrate`.\n")


@pytest.mark.parametrize(
    "line", ["-v 0 dead-letters list", "dead-letters -v 0 list", "dead-letters list -v 0"]
)
def test_djangos_options_may_come_anywhere(line):
    parser = load_command_class("eventbus", "eventbus").create_parser("manage.py", "eventbus")
    options = parser.parse_args(line.split())
    assert (options.verbosity, options.traceback) == (0, False)
