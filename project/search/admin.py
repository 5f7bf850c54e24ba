from django.contrib import admin

from project.search.models import Entry

admin.site.register(Entry, list_display=["order_id", "text"], search_fields=["text"])
