"""The transparency report: a period's totals, as text, JSON, CSV and HTML."""
