"""The processes of a fleet: Celery workers and their supervisor."""
