"""What a project declares: event classes, handlers and subscribers.

Start with `subscribers.py`, whose decorators record declarations at import time. `registry.py`
later validates them and turns each into a `Handler` for each of its aggregates.
"""
