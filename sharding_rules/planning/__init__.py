"""From a rule and operand layouts to a plan: plain Python over shapes and axis names."""
