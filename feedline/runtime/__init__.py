"""What the loop calls: launching, optimisation, checkpoints, metrics and logs."""
