"""Our own versions of what other systems' graders import. A grader finds each as a top-level package."""
