"""The rules of review, which the review page, the API and the command line share."""
