"""What operators can see and change while the service runs."""
