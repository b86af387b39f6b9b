"""CUDA graphs, and several cohorts on one GPU."""
