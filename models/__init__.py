"""Models take arrays and return arrays. They know nothing of jobs, files or settings."""
