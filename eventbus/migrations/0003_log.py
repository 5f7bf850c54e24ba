from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("eventbus", "0002_commit_records_and_known_handlers"),
    ]

    operations = [
        migrations.CreateModel(
            name="Log",
            fields=[
                ("id", models.SmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("version", models.SmallIntegerField(default=1)),
                ("sequence", models.BigIntegerField(default=0)),
                ("locked_at", models.BigIntegerField(default=0)),
                ("regrouped", models.BigIntegerField(default=0)),
                ("moved_to", models.TextField(blank=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogCommit",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("group_id", models.BigIntegerField(db_index=True)),
                ("group_name", models.TextField()),
                ("partition_id", models.BigIntegerField(db_index=True)),
                ("log_offset", models.BigIntegerField()),
                ("metadata", models.TextField(blank=True)),
                ("owner", models.BigIntegerField(null=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogMember",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("group_id", models.BigIntegerField(db_index=True)),
                ("group_name", models.TextField()),
                ("topics", models.JSONField()),
                ("holder", models.CharField(max_length=255)),
                ("joined", models.BigIntegerField()),
                ("session", models.IntegerField()),
                ("expires_at", models.BigIntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogPartition",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("topic_id", models.BigIntegerField(db_index=True)),
                ("number", models.IntegerField()),
                ("start_offset", models.BigIntegerField(default=0)),
                ("end_offset", models.BigIntegerField(default=0)),
                ("sequence", models.BigIntegerField()),
                ("compacted_below", models.BigIntegerField(default=0)),
                ("tombstones_below", models.BigIntegerField(default=0)),
                ("tombstones_since", models.BigIntegerField(default=0)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogReceipt",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("channel_id", models.BigIntegerField()),
                ("token", models.BigIntegerField()),
                ("outbox_rows", models.BinaryField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogRecord",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "partition_id",
                        "log_offset",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("partition_id", models.BigIntegerField()),
                ("log_offset", models.BigIntegerField()),
                ("written_at", models.BigIntegerField()),
                ("record_key", models.BinaryField(null=True)),
                ("value", models.BinaryField(null=True)),
                ("headers", models.BinaryField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LogTopic",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=500)),
                ("config", models.JSONField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
    ]
