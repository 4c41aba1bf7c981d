"""What the front costs, model time aside: the three real processes beside LiteLLM's Responses bridge."""
