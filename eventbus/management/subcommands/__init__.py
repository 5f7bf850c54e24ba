"""The subcommands of `manage.py eventbus`.

Each is a module here with a docstring (its help), `add_arguments(parser)` and
`run(command, options)`. It writes to `command.stdout`, and fails by raising `CommandError`.
"""

NAMES = [
    "broker",
    "dead-letters",
    "lag",
    "prune",
    "relay",
    "scheduler",
    "topics",
]
