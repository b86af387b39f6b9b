"""Trains a cohort's trials as one wide network."""
