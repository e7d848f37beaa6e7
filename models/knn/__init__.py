"""Exact k-nearest-neighbour classification: screen cheaply, then decide exactly."""
