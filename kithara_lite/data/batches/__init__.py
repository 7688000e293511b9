"""Pack examples into rows, and make the batch of each step."""
