from django.db import migrations, models

import eventbus.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("eventbus", "0008_journal"),
    ]

    operations = [
        migrations.CreateModel(
            name="KeptEvent",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("saga", models.CharField(max_length=200)),
                ("key", eventbus.models.fields.ExactCharField(max_length=255)),
                ("instance", models.BigIntegerField(db_index=True)),
                ("at", models.DateTimeField()),
                ("event_type", eventbus.models.fields.ExactCharField(max_length=255)),
                ("aggregate_type", eventbus.models.fields.ExactCharField(max_length=255)),
                ("event_id", models.CharField(max_length=255)),
                ("aggregate_id", models.CharField(blank=True, max_length=255)),
                ("version", models.SmallIntegerField(default=1)),
                ("document", models.BinaryField()),
                ("lane", models.BigIntegerField()),
                ("failed_in", models.CharField(max_length=100, null=True)),
                ("error", models.TextField(blank=True)),
                ("is_queued", models.BooleanField(default=False)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "indexes": [models.Index(fields=["saga", "at"], name="eventbus_kept_age")],
            },
        ),
        migrations.CreateModel(
            name="SagaHistoryEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("saga", models.CharField(max_length=200)),
                ("key", eventbus.models.fields.ExactCharField(max_length=255)),
                ("instance", models.BigIntegerField(db_index=True)),
                ("at", models.DateTimeField()),
                ("event_type", eventbus.models.fields.ExactCharField(max_length=255)),
                ("aggregate_type", eventbus.models.fields.ExactCharField(max_length=255)),
                ("event_id", models.CharField(max_length=255)),
                ("aggregate_id", models.CharField(blank=True, max_length=255)),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("handled", "Handled"),
                            ("ignored", "Ignored"),
                            ("discarded", "Discarded"),
                        ],
                        max_length=10,
                    ),
                ),
                ("step", models.CharField(blank=True, max_length=255)),
                ("from_state", models.CharField(blank=True, max_length=100)),
                ("to_state", models.CharField(blank=True, max_length=100)),
                ("data", models.BinaryField(null=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "indexes": [models.Index(fields=["saga", "id"], name="eventbus_saga_recent")],
            },
        ),
    ]
