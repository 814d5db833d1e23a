"""HTTP and the review page."""
