"""NumPy as people type it: our versions of its functions and methods, registered under its names."""
