"""Running a function on each batch, in this process or in others."""
