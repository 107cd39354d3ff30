"""Starting the ranks, and stopping them: processes, devices and signals."""
