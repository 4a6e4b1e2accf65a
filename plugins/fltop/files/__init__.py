"""Reading and writing user files. No reader executes code from a file."""
