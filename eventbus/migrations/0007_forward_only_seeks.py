from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("eventbus", "0006_repairs"),
    ]

    operations = [
        migrations.AddField(
            model_name="control",
            name="forward_only",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
