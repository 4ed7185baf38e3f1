from django.apps import AppConfig
from django.db.backends.signals import connection_created

from tarry.contrib.django import connections
from tarry.runtime.framework import FRAMEWORKS, Framework

_DJANGO = Framework(connections.around_plain, connections.around_async, "django:setup")


class TarryConfig(AppConfig):
    name = "tarry.contrib.django"
    label = verbose_name = "tarry"

    def ready(self) -> None:
        connection_created.connect(connections.note_opened)
        if _DJANGO not in FRAMEWORKS:
            FRAMEWORKS.append(_DJANGO)
