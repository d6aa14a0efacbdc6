"""What the compiler and the run time share. Imports neither torch nor Halide."""
