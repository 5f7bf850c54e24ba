"""What adapters implement: one module each for brokers, formats and executors."""
