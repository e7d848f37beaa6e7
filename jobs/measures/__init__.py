"""Figures from counts and scores. They know nothing of jobs."""
