"""One reader for each format of line. A reader returns None for a line of another format."""
