"""`nibble explain`: what the compiler made of a program, as one HTML page."""
