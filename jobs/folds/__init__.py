"""Cross-validation: tuning by folds, and what a job with folds finds out about its data."""
