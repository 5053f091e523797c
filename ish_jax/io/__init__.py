"""File discovery, image decoding, CSV reading, atomic writes and table output for both packages."""
