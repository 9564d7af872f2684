"""Image data sets: finding, reading and checking them."""
