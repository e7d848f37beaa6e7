"""Softmax regression: training, and scoring that is the same on every processor."""
