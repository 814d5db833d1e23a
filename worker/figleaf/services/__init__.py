"""The business rules: intake, fetching, review, hash lists, webhooks, retention and metrics."""
