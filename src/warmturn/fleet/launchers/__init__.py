"""How each engine is started, one file each. Private."""
