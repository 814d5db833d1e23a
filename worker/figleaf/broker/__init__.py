"""The Celery broker. Database rows are the job queue; a message only wakes a worker."""
