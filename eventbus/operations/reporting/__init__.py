"""Runs inside `consume`: writes reports, samples the lag, and applies pauses and seeks.

Start with `monitor.py`. Consumers and operators communicate only through the database.
"""
