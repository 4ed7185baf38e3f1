from django.db import migrations, models


def _id():
    return models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("id", _id()),
                ("cents", models.PositiveIntegerField()),
                ("tracking", models.TextField(default="")),
            ],
        ),
        migrations.CreateModel(
            "Charge",
            [
                ("id", _id()),
                ("cents", models.PositiveIntegerField()),
                ("order", models.ForeignKey("shop.Order", on_delete=models.PROTECT)),
            ],
        ),
    )
