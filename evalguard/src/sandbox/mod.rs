//! What confines a command under `run`, besides the network hooks.
