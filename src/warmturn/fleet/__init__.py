"""Which processes make a fleet, and keeping them alive for exactly as long as we are. Private."""
