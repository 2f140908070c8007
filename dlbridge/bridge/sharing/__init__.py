"""Memory that several processes map, and the ways to tell another process where it is."""
