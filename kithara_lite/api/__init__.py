"""The classes that users import, and how a config builds them."""
