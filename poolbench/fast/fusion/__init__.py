"""Neighbouring layers computed together on one CPU core, a few images at a time, so that maps stay in the cache."""
