"""`consume` with Python's own garbage collection, which `call_command` leaves alone."""

import django
from django.core.management import call_command

django.setup()
call_command("consume")
