"""From two layouts and two block tables to byte copies. Pure, and the same for every transport."""
