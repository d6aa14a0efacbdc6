"""What the front end and the back end both need of Halide's Python binding."""
