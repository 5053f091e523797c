"""The device mesh, and coordination between processes."""
