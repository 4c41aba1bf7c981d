"""The toolbroker: tool names and argument repair."""
