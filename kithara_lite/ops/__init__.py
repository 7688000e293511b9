"""The numerical kernels: attention, the delta rule, experts, the chunked loss and quantization."""
