import os

SECRET_KEY = "only for trying it out"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["tarry.contrib.django", "shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

if "PGDATABASE" in os.environ:  # libpq's other variables give the rest
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
else:
    options = {"transaction_mode": "IMMEDIATE"}  # as several processes write to the file
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db", "OPTIONS": options}
DATABASES = {"default": database | {"CONN_MAX_AGE": 60, "CONN_HEALTH_CHECKS": True}}
