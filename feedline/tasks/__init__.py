"""The methods of learning, one to a file. `Task`, in training/tasks.py, says what they need."""
