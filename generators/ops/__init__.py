"""The formulas behind `ht.ops`. The extension carries them, and compiles them on first use."""
