"""Makes a Program of a function or a generator. Imports nothing that comes later."""
