"""The queue, and the two-sandbox harness."""
