"""What must be known of other libraries' layers: one adapter a file."""
