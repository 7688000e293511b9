"""The one decoder, its weights, and a small table for each family."""
