"""`nibble reduce`: shrinks a program that fails to a small one that fails in the same way."""
