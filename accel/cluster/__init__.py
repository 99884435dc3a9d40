"""Who this process is in a job, how the job starts, and how it ends when one of its ranks fails."""
