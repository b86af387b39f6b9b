"""Processes that run the engine, here or on a cluster, so that a fault in one trial stays there."""
