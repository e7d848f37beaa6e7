"""Running a job's steps: in this process, or on Celery."""
