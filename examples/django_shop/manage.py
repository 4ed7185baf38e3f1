"""A shop on Django. Its order and its run commit together, and it charges each order once.

python manage.py migrate
python manage.py tarry worker shop.workflows:wf &
python manage.py runserver &
curl -d cents=2350 localhost:8000/orders
curl -d tracking=1Z999 localhost:8000/orders/1/shipped
curl localhost:8000/orders/1

It has no login, and its settings are for trying it out.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
