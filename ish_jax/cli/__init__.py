"""Command plumbing for both packages: argument parsers, error reporting and config files."""
