"""From a fleet as it would be launched to the same fleet as it is simulated. Private."""
