"""The one way of every request: parse it, plan it, check it, record it, refit, and apply the plan."""
