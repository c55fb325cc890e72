"""What each unit tracks."""
