"""Trains and evaluates skin models."""
