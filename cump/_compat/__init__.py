"""What cump needs of other libraries beyond their public interfaces. tests/compat checks each assumption."""
