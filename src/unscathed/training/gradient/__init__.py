"""What every method that uses gradients shares."""
