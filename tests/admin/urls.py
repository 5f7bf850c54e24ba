from django.contrib.admin import AdminSite
from django.urls import path

from eventbus.admin import register

register(site := AdminSite(name="ops"))

urlpatterns = [path("ops/", site.urls)]
