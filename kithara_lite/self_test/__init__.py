"""`doctor --self-test`: every fused path against a plain one, on the devices that are present."""
