"""From files to batches: readers, examples, the token cache, packing. NumPy, no JAX."""
