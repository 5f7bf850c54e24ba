"""`consume --processes` and `--reload`: a parent that runs the same command as its children."""
