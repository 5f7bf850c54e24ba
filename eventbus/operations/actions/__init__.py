"""What an operator can do: pause, seek, replay, discard, browse events and create topics."""
