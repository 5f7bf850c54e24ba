"""What a consumer keeps in the database.

Start with `claims`: a process writes a partition's `dead_letters` only while it has claimed the
partition. `handovers` makes a new owner wait for handlers that the last one is still running.
`inbox` serves `dedupe=True`. `identity` makes the rows' keys.
"""
