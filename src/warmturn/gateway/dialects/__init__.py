"""How each engine is told to carry out a route, one file each. Private."""
