"""Running a session."""
