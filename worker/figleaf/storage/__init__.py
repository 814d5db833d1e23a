"""Uploads and model files, in a directory or in S3."""
