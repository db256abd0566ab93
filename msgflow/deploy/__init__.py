"""From declarations to one resource plan, and from the plan to AWS."""
