"""What a server counts and logs. `serving` writes it and `status` shows it."""
