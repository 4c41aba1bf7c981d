"""What every service needs to start: configuration, errors, gRPC set-up and logs."""
