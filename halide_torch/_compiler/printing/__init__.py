"""C++ text: arithmetic for any device, and the host's code around a kernel's parts."""
