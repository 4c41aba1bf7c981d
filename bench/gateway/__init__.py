"""What the front costs, model time aside: Trunkline's real processes beside LiteLLM and SMG."""
