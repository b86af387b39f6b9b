"""A trained network from a report: loading it, predicting with it and exporting it."""
