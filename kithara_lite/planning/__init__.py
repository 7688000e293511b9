"""Hardware, memory estimates and ahead-of-time compilation."""
