from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("eventbus", "0003_log"),
    ]

    operations = [
        migrations.CreateModel(
            name="Cutover",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("finished", models.BooleanField(default=False)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
    ]
