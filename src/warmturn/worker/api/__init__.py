"""The worker's HTTP surface. Private."""
