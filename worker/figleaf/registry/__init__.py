"""Installing and activating models."""
