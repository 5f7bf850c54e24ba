"""The Prometheus metrics and the probes that `consume --http` serves.

Start with `catalogue.py`. Values are read at each scrape, so an event costs nothing extra.
"""
