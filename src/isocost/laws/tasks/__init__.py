"""From loss to the accuracy of a task, and so to the compute that an accuracy needs."""
