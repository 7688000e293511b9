"""Scripts and manifests that start a run on a pod or a cluster."""
