"""The subcommands of `manage.py eventbus`.

Each is a module here with a docstring (its help), `add_arguments(parser)` and
`run(command, options)`. It writes to `command.stdout`, and fails by raising `CommandError`.
"""

NAMES = [
    "asyncapi",
    "broker",
    "dead-letters",
    "forget",
    "handlers",
    "lag",
    "pause",
    "prune",
    "relay",
    "resume",
    "scheduler",
    "seek",
    "tail",
    "topics",
]
