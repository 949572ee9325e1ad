"""What can be proved of a program in normal form. Rewrites match on this, and not on spelling."""
