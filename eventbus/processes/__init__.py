"""Keeps services running: on threads, and for `--processes` or `--reload` in child processes.

Start at `supervisor`. A parent runs a `ChildSupervisor` for each child, which runs a
`ParentConnection` beside its other services. `garbage` tunes the collector of a `consume` process.
"""
