"""`manage.py consume` and `manage.py eventbus`. Start in `commands/`."""
