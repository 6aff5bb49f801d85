"""`plan`: which layouts to try, what to buy, and the fleet to launch. Private."""
