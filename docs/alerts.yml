# Example Prometheus rules for eventbus. The thresholds are starting points.
# Every replica reports the broker's and the database's figures, so those are taken with max.
groups:
  - name: eventbus
    rules:
      - alert: EventbusNoConsumer
        expr: absent(eventbus_loop_up)
        for: 3m
        labels: {severity: page}
        annotations:
          summary: No consume process is reporting.

      - alert: EventbusLoopStuck
        expr: eventbus_loop_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The loop of {{ $labels.subscriber }} on {{ $labels.instance }} is not turning.

      - alert: EventbusBrokerUnreachable
        expr: eventbus_broker_up == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The broker does not answer {{ $labels.instance }}.

      - alert: EventbusDatabaseUnreachable
        expr: eventbus_database_up == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The database does not answer {{ $labels.instance }}.

      - alert: EventbusWaiting
        expr: eventbus_waits > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.subscriber }} on {{ $labels.instance }} waits for a lock or a server."

      - alert: EventbusCommitStalled
        expr: |
          max by (subscriber, topic, partition) (min_over_time(eventbus_lag_records[10m])) > 0
          and max by (subscriber, topic, partition) (changes(eventbus_committed_offset[10m])) == 0
          unless max by (subscriber, topic, partition) (eventbus_partition_paused) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $labels.subscriber }} has work on {{ $labels.topic }}[{{ $labels.partition }}], and
            its commit does not move. The admin names the event that blocks it.

      - alert: EventbusFallingBehind
        expr: |
          sum by (subscriber) (max by (subscriber, topic, partition) (deriv(eventbus_lag_records[10m]))) > 0
          and sum by (subscriber) (max by (subscriber, topic, partition) (eventbus_lag_records)) > 1000
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The lag of {{ $labels.subscriber }} keeps growing.

      - alert: EventbusHandlerOutage
        expr: max by (subscriber, handler) (eventbus_handler_outage) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Every call of {{ $labels.handler }} fails. Look at what it depends on.

      # Held events do not count as lag, so no rule above notices them.
      - alert: EventbusDeadLetters
        expr: max by (subscriber) (eventbus_dead_letters) > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: Dead letters of {{ $labels.subscriber }} wait to be replayed or discarded.

      - alert: EventbusOutboxStuck
        expr: max by (connection, database) (eventbus_outbox_oldest_age_seconds) > 120
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Events in the outbox of {{ $labels.database }} are not reaching the broker.

      - alert: EventbusNoRelay
        expr: max by (connection, database) (eventbus_outbox_relay_up) == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: No relay is sending the outbox of {{ $labels.database }}.

      - alert: EventbusProcessesDying
        expr: increase(eventbus_process_restarts_total[15m]) > 3
        labels: {severity: ticket}
        annotations:
          summary: Child processes on {{ $labels.instance }} keep dying.
