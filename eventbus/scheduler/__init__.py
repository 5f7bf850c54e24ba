"""`schedule` and `cancel`, and the scheduler, which publishes each event when it is due.

Each call writes a revision of a schedule, through the outbox, to a compacted topic (`records`).
Start at `service`, whose `consumer` replays each partition of that topic into an `index`.
"""
