"""Composite operators built from the graph's own. Every front end calls these, and they know no file format."""
