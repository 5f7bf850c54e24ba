"""Moves a log from the database broker to Kafka. Start with `steps`.

`plan` says what would move and what is in the way. `topic_copy` decides which records each Kafka
partition gets, and where each group then stands. `state` records how far a cutover has come.
"""
