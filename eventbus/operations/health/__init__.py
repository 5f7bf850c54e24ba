"""What an operator is shown: each subscriber's lag, dead letters and health.

Start with `gathering.py`, which builds a `SubscriberSnapshot`. `rules.py` judges one.
`outbox.py` and `schedules.py` gather and judge the outboxes and the schedulers.
"""
