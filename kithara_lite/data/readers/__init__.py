"""Read files and tables as rows."""
