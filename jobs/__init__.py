"""A job's life: its spec, submission, remaining steps, reduction and reports."""
