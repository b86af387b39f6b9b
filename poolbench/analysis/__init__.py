"""Statistics and verdicts, from stored trials alone."""
