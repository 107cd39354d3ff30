"""What bench.py calls: the race, the other libraries' loaders, and the report."""
