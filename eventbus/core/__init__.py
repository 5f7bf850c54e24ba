"""The engine: which events may run, and what may be committed. It does no I/O and has no clock.

Start with `engine`. A fetched record passes through `intake` into its aggregate's lane (`lanes`),
is given to a worker by `dispatch`, and is finished by `outcomes`; `acks` turns that into a commit.
`parking` moves lanes to the database and back. Other packages see its state only as a `snapshot`.
"""
