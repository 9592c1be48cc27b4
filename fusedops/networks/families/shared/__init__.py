"""Parts that the fused forms and plain networks of several families are made of."""
