"""What a trace records, and what is known of the operators in it."""
