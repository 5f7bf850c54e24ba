import django.utils.timezone
from django.db import migrations, models

import eventbus.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Checkout",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", eventbus.models.fields.ExactCharField(max_length=255, unique=True)),
                ("state", eventbus.models.fields.ExactCharField(max_length=100)),
                ("state_is_final", models.BooleanField(default=False, editable=False)),
                (
                    "state_entered_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                ("state_timeout_at", models.DateTimeField(editable=False, null=True)),
                ("state_timeout_id", models.UUIDField(editable=False, null=True)),
                ("email", models.EmailField(max_length=254)),
                ("product", models.CharField(max_length=100)),
                ("quantity", models.PositiveIntegerField(default=0)),
                ("payment_id", models.CharField(blank=True, max_length=50)),
            ],
            options={
                "abstract": False,
                "indexes": [
                    models.Index(
                        fields=["state", "state_is_final", "state_entered_at"],
                        name="checkout_ch_state_4228d1_idx",
                    )
                ],
            },
        ),
    ]
