"""A Django app: add "tarry.contrib.django" to INSTALLED_APPS."""
