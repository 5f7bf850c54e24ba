import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Control",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("group_id", models.UUIDField(db_index=True)),
                (
                    "kind",
                    models.CharField(choices=[("pause", "Pause"), ("seek", "Seek")], max_length=10),
                ),
                ("topic", models.CharField(blank=True, max_length=500)),
                ("partition", models.IntegerField(null=True)),
                ("offset", models.BigIntegerField(null=True)),
                ("asked_by", models.CharField(blank=True, max_length=255)),
                ("asked_at", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Handover",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("partition_id", models.UUIDField(db_index=True)),
                ("lane", models.TextField()),
                ("expires_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="InboxEntry",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("handled_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LastReading",
            fields=[
                ("group_id", models.UUIDField(primary_key=True, serialize=False)),
                ("taken_at", models.FloatField()),
                ("subscription", models.BooleanField(default=False)),
                ("document", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="MalformedSchedule",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("topic", models.CharField(max_length=500)),
                ("partition", models.IntegerField()),
                ("offset", models.BigIntegerField()),
                ("key", models.BinaryField(null=True)),
                ("value", models.BinaryField(null=True)),
                ("cause", models.TextField()),
                ("found_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Ownership",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("token", models.UUIDField(null=True)),
                ("level", models.BigIntegerField()),
                ("deaths", models.IntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Presence",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("group_id", models.UUIDField()),
                ("expires_at", models.DateTimeField()),
                ("document", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="RelayLease",
            fields=[
                ("channel", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("token", models.UUIDField(null=True)),
                ("holder", models.CharField(blank=True, max_length=255)),
                ("expires_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Suspect",
            fields=[
                ("identity", models.UUIDField(primary_key=True, serialize=False)),
                ("partition_id", models.UUIDField(db_index=True)),
                ("deaths", models.IntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("identity", models.UUIDField(unique=True)),
                ("subscriber", models.CharField(max_length=200)),
                ("group", models.CharField(max_length=700)),
                ("handler", models.CharField(max_length=255)),
                ("peers", models.JSONField(default=list)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("failed", "Failed"),
                            ("held", "Held"),
                            ("replayed", "Replayed"),
                            ("discarded", "Discarded"),
                        ],
                        max_length=10,
                    ),
                ),
                ("holds_lane", models.BooleanField(default=True)),
                ("lane", models.TextField()),
                ("lane_id", models.UUIDField()),
                ("partition_id", models.UUIDField()),
                ("topic", models.CharField(max_length=500)),
                ("partition", models.IntegerField()),
                ("offset", models.BigIntegerField()),
                ("index", models.IntegerField(default=0)),
                ("step", models.IntegerField(default=0)),
                ("timestamp", models.BigIntegerField(default=-1)),
                ("key", models.BinaryField(null=True)),
                ("value", models.BinaryField(null=True)),
                ("headers", models.BinaryField()),
                ("size", models.IntegerField(default=0)),
                ("aggregate_id", models.CharField(blank=True, max_length=255)),
                ("event_id", models.CharField(blank=True, max_length=255)),
                ("event_type", models.CharField(blank=True, max_length=255)),
                ("error_type", models.CharField(blank=True, max_length=255)),
                ("error", models.TextField(blank=True)),
                ("traceback", models.TextField(blank=True)),
                ("attempts", models.IntegerField(default=0)),
                ("stored_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("failed_at", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["lane_id", "offset", "index", "step"], name="eventbus_dl_lane"
                    ),
                    models.Index(fields=["partition_id", "state"], name="eventbus_dl_partition"),
                    models.Index(
                        fields=["state", "subscriber", "handler", "error_type"],
                        name="eventbus_dl_cause",
                    ),
                    models.Index(fields=["aggregate_id"], name="eventbus_dl_aggregate"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Console",
            fields=[],
            options={
                "verbose_name_plural": "console",
                "permissions": [
                    ("view_console", "Can view the console"),
                    ("view_payloads", "Can read event payloads and tracebacks"),
                    ("operate", "Can pause, seek, replay and discard"),
                ],
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("eventbus.lastreading",),
        ),
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("version", models.SmallIntegerField(default=1)),
                ("channel", models.CharField(max_length=255)),
                ("lane", models.BigIntegerField()),
                (
                    "state",
                    models.SmallIntegerField(
                        choices=[(0, "Ready"), (1, "Failed"), (2, "Held"), (3, "Discarded")],
                        default=0,
                    ),
                ),
                ("topic", models.CharField(max_length=500)),
                ("key", models.BinaryField(null=True)),
                ("value", models.BinaryField(null=True)),
                ("headers", models.BinaryField()),
                ("schedule_id", models.BinaryField(null=True)),
                ("event_id", models.CharField(max_length=255)),
                ("event_type", models.CharField(max_length=255)),
                ("created_at", models.DateTimeField()),
                ("attempts", models.IntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("refused", models.BooleanField(default=False)),
                ("retry_at", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["channel", "state", "id"], name="eventbus_outbox_queue"),
                    models.Index(fields=["lane", "state"], name="eventbus_outbox_lane"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("group_id", models.UUIDField()),
                ("step", models.IntegerField()),
                ("at", models.FloatField()),
                ("lag", models.BigIntegerField()),
                ("arrived", models.BigIntegerField()),
                ("handled", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["group_id", "step"], name="eventbus_sample_chart")
                ],
            },
        ),
    ]
