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
          summary: Every subscriber has stopped, since no consume process is reporting.

      # The console's verdict. It counts events that wait in the outbox, which no lag shows. It needs
      # some process to report it: another subscriber's, or "manage.py eventbus monitor".
      - alert: EventbusSubscriberStopped
        expr: max by (subscriber) (eventbus_subscriber_status{status="stopped"}) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.subscriber }} has stopped: events wait, and it has no consumer or no relay."

      # For when the dead process was the only one of this project, and others keep reporting.
      - alert: EventbusSubscriberGone
        expr: |
          max by (subscriber) (max_over_time(eventbus_loop_up[1d]))
          unless max by (subscriber) (eventbus_subscriber_status)
          unless max by (subscriber) (eventbus_loop_up)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.subscriber }} has stopped reporting. Silence this if it was removed."

      - alert: EventbusSubscriberStalled
        expr: max by (subscriber) (eventbus_subscriber_status{status="stalled"}) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.subscriber }} is stalled. The console says what it waits for."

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
          unless max by (subscriber, topic, partition) (max_over_time(eventbus_partition_waiting_by_choice[10m])) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $labels.subscriber }} has work on {{ $labels.topic }}[{{ $labels.partition }}], and
            its commit does not move. The admin names the event that blocks it.

      # The console's verdict, since the lag leaves out a backlog that has moved to the database, and
      # grows behind a deferred event while all the others are handled.
      - alert: EventbusFallingBehind
        expr: |
          max by (subscriber) (avg_over_time(eventbus_subscriber_status{status="falling_behind"}[15m])) > 0.5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The backlog of {{ $labels.subscriber }} keeps growing.

      # However slowly it got there, and wherever it waits. Allow for your longest Defer.
      - alert: EventbusOldEvent
        expr: max by (subscriber) (eventbus_oldest_waiting_age_seconds) > 3600
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: An event has waited for {{ $labels.subscriber }} for over an hour.

      - alert: EventbusHandlerOutage
        expr: max by (subscriber, handler) (eventbus_handler_outage) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Every call of {{ $labels.handler }} fails. Look at what it depends on.

      - alert: EventbusTenantOutage
        expr: max by (subscriber, handler) (eventbus_handler_tenants_in_outage) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.handler }} keeps failing for some tenants. The console names them."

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

      - alert: EventbusSchedulerStopped
        expr: max by (connection) (eventbus_scheduler_status{status="stopped"}) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No scheduler is firing the schedules of {{ $labels.connection }}.

      - alert: EventbusSchedulesOverdue
        expr: max by (connection) (eventbus_schedules_overdue) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Schedules of {{ $labels.connection }} are overdue. Is the scheduler paused?

      - alert: EventbusProcessesDying
        expr: increase(eventbus_process_restarts_total[15m]) > 3
        labels: {severity: ticket}
        annotations:
          summary: Child processes on {{ $labels.instance }} keep dying.
