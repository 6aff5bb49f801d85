"""The routing core and the engine in virtual time, and the search for the best layout. Private."""
