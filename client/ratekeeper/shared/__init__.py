"""What the client and the server must do alike. Applications should not import it."""
