"""How eventbus uses Django's database connections, whichever table it is after.

`waits` bounds the waits for locks and sockets, with the thread in `watchdog`. `inserts` writes
many rows. `drivers` holds what needs the private parts of Django and of the database drivers.
"""
