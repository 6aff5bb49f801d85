"""Which worker does what. No I/O and no clock: events and the time go in, decisions come out. Private."""
