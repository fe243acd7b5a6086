"""The `kernel` dialect: the forms that say what a kernel computes, and under which schedule."""
