"""The journal that `JOURNAL_DAYS` turns on: what happened to each event, without its payload.

`entries` is the stored format, `table` has the SQL, and `writer` is the thread that writes.
The consumer, the relay and the scheduler each have a `journal.py` that says what they record.
"""
