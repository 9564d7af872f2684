"""What both tasks need to find, fetch and read their data's files."""
