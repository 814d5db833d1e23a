"""`figleaf submit`: a client of the HTTP API."""
