"""A checkpoint's files: found, downloaded, checked and read. No code or pickle is ever run."""
