"""How eventbus uses Django's database connections, whichever table it is after.

Start with `waits`, which bounds the waits for locks and sockets. `retrying` repeats work through
an outage, `inserts` writes many rows, and `notifications` waits for other processes' commits.
`shared` lends a few connections to many threads.
`drivers` holds what needs the private parts of Django and of the database drivers.
"""
