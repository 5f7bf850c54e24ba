"""What `make demo` runs. Your own project needs none of this."""
