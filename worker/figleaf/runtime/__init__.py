"""Access to files, processes, threads, logs and the terminal, with no knowledge of moderation."""
