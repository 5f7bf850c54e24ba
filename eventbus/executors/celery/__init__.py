"""Runs handlers that are Celery tasks. Start with `executor`, then the keys in `redis_state`.

    consumer: executor -> sender -> Celery's broker          result_reader -> Outcome
    worker:                         worker -> attempts -> Redis ^
                                                ^ your middleware and task

`claims` stops the tasks of a partition's former owner. `eager` runs tasks without a worker.
"""
