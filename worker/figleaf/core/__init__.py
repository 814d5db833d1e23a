"""Findings, policies, decisions and errors. This package imports nothing else of Figleaf."""
