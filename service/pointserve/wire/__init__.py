"""The wire format, shared by server and client. No I/O."""
