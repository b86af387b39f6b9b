"""Convolutions and dense layers for one CPU core, where they beat torch's own."""
