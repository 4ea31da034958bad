"""`sync`: a job of `folder.read` and `folder.write` for each destination."""
