"""The kinds of model that a job can score with."""
