"""Hugging Face, PEFT and KerasHub folders, in and out."""
