"""Progress, metric sinks and the report."""
