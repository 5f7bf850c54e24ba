"""What runs inside `consume` for operators: it reports, samples, and obeys controls."""
