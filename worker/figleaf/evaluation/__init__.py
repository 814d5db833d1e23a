"""Evaluates models on labelled images or on moderators' decisions, and renders the results."""
