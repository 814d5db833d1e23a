"""The Celery app, its tasks, and the supervisor that runs them."""
