"""Quix Streams, with its default at-least-once checkpoints."""

import tempfile

from quixstreams import Application

from benchmarks.subjects.work import JOB, chosen, decode

handle = chosen()
app = Application(
    JOB["bootstrap"],
    consumer_group=JOB["group"],
    auto_offset_reset="earliest",
    consumer_extra_config=JOB["fetch"],
    state_dir=tempfile.mkdtemp(dir=JOB["folder"]),
    loglevel="WARNING",
)
app.dataframe(app.topic(JOB["topic"], value_deserializer="bytes")).update(
    lambda value, key, timestamp, headers: handle(decode(headers, value)), metadata=True
)
app.run()
