"""What an operator is shown: each subscriber's lag, dead letters and health.

Start with `gathering.py`, which builds a `SubscriberSnapshot`. `rules.py` judges one.
"""
