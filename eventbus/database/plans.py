"""Reads from a table that is used as a queue, whatever PostgreSQL's statistics say of it.

Such a table is mostly analyzed while it is empty, or while a big transaction is still filling it.
The planner then expects one row, finds every index as good as any other, and scans and sorts a
whole backlog, even once for each row of an outer query.
"""

from collections.abc import Sequence
from typing import Any

from django.db import connections

from eventbus.database.drivers import skip_to_last_result

# JIT is off because a sort that cannot be avoided now looks costly enough to be compiled.
_FOLLOW_ORDER = "SELECT " + ", ".join(
    f"set_config('{name}', 'off', true)"
    for name in ("enable_sort", "enable_seqscan", "enable_bitmapscan", "jit")
)


def read_in_index_order(using: str, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
    """Runs a SELECT, in one round trip. Each ORDER BY in it picks the index that has that order.

    Inside a transaction it is a plain query, since the settings would last until that ends.
    """
    connection: Any = connections[using]
    with connection.cursor() as cursor:
        if connection.vendor != "postgresql" or connection.in_atomic_block:
            cursor.execute(sql, parameters or None)
        else:
            # Several statements cannot take parameters.
            query = connection.ops.compose_sql(sql, parameters) if parameters else sql
            cursor.execute(f"{_FOLLOW_ORDER}; {query}")
            skip_to_last_result(cursor)
        return list(cursor.fetchall())
