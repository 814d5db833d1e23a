"""The detectors. They know no queue, database or HTTP."""
