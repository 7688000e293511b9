"""The decoder: its blocks, the stack of layers, and a file for each family of models."""
