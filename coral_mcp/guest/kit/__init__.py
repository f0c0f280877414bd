"""What the reusable graders share. Loading a task reads its hidden files with the same code, to fail early."""
