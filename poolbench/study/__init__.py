"""Carries a recipe through to its report: checking, grouping into cohorts, dispatching and storing."""
