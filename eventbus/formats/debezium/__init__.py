"""Debezium's records, as Kafka Connect's JSON converter writes them.

changes.py, flattened.py and outbox.py each read one shape of record. connect.py opens the
converter's wrapper, rows.py takes out the values that the database did not log, and columns.py
reads a column as its field's type.
"""
