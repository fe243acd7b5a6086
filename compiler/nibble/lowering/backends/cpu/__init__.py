"""The CPU's back end."""
