"""One trial's ordinary module: finding and filling its sites, its random streams and its state."""
