"""Recipes: their schema, how they are read, and the plan of trials that they stand for."""
