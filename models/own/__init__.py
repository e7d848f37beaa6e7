"""The user's own models, as classifiers and as encoders."""
