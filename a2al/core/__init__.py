"""The protocol with no I/O: no `async`, socket, file, thread, clock or logging. Time is an argument."""
