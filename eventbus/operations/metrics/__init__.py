"""What `consume --http` serves. All of it is read when asked for, and nothing per event."""
