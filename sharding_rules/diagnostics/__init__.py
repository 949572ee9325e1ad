"""What the user is told while a program is traced: strict errors, warnings and source lines."""
