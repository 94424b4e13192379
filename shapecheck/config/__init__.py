"""What users type: options, shapes and quantities. Nothing here imports torch."""
