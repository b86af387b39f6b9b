"""What a study leaves behind: trial records, the store and the report."""
