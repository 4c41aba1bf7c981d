"""Models on other servers. Each wire is the reverse of a client API: a conversation out, events back."""
