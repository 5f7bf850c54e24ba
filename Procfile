# Django's own server is enough for the example. In production, put gunicorn or the like here.
web: python manage.py runserver --noreload --insecure 127.0.0.1:${PORT:-8000}
consumer: python manage.py consume
worker: celery --app project --quiet worker --concurrency 3 --without-mingle --without-gossip
