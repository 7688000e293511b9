"""KerasHub presets of our families, converted to and from Hugging Face's layout."""
