"""Downloading images from http(s) and s3:// URLs. No message includes a URL: it may be secret."""
