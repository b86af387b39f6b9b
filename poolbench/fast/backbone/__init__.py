"""Computes a frozen backbone once, and trains what follows it on the stored features."""
