"""What operators see and do, shared by the admin console and the commands.

`reporting` runs inside `consume` and writes to the database. `health` reads that back and judges
it. Above both are `actions`, `metrics`, `asyncapi` and `contracts`, and below them all is
`action_log`. Imports point only down.
"""
