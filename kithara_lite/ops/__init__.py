"""Attention, RoPE, the chunked loss and quantization, in pure JAX."""
