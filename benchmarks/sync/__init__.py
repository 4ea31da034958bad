"""`sync` beside rsync and rclone."""
