"""What has been measured about the cluster, and what it predicts."""

from streamgrid.resources.links import Link, LinkHistory, Sample, recent_mean

__all__ = ["Link", "LinkHistory", "Sample", "recent_mean"]
