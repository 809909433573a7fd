"""What agents and tasks both need of the operating system."""
