"""The built-in operators. Each file that does not start with _ is built into the extension."""
