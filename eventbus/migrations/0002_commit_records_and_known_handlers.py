from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("eventbus", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="CommitRecord",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("offset", models.BigIntegerField()),
                ("log_id", models.CharField(blank=True, max_length=100)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="KnownHandler",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("service_id", models.UUIDField(db_index=True)),
                ("subscriber", models.CharField(max_length=200)),
                ("group", models.CharField(max_length=700)),
                ("handler", models.TextField()),
                ("aggregate", models.TextField()),
                ("forgotten", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
