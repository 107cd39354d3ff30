"""From the command line and conf/ to one checked, read-only configuration."""
