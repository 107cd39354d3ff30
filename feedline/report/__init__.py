"""What is written about a trained model, for people to read."""
